//! QEMU saves nothing of a virtio-pmem device, so a restored guest has one that was never set up.
//! Its memory is still there, but a flush waits for ever, and Linux flushes before each reboot.
//!
//! The driver fails a flush at once if the device says that it needs a reset. So after a restore we
//! map the device's registers again and set that bit. A read-only layer has nothing to flush.

use std::fs;
use std::io;
use std::os::unix::fs::FileExt;

use crate::virtio_pci::{COMMON_CONFIG, ConfigSpace};

/// The vendor and device of virtio-pmem, and the subsystem that only QEMU gives it.
const PMEM_IDS: [u8; 4] = [0xf4, 0x1a, 0x5b, 0x10];
const QEMU_IDS: [u8; 4] = [0xf4, 0x1a, 0x00, 0x11];
// Places in PCI's configuration space.
const COMMAND: u64 = 0x04;
const MEMORY_ENABLED: u8 = 2;
const BARS: std::ops::Range<usize> = 0x10..0x28;
const SUBSYSTEM: std::ops::Range<usize> = 0x2c..0x30;
// From the virtio specification, 4.1.4.
const DEVICE_STATUS: u32 = 0x14;
const NEEDS_RESET: u8 = 0x40;

/// It has the device's configuration space as that was at the boot.
pub struct QemuPmem(ConfigSpace);

impl QemuPmem {
    pub fn find_all() -> io::Result<Vec<Self>> {
        let mut found = Vec::new();
        for device in fs::read_dir("/sys/bus/pci/devices")? {
            let config = ConfigSpace::open(device?.path().join("config"))?;
            if config.bytes.starts_with(&PMEM_IDS) && config.bytes[SUBSYSTEM] == QEMU_IDS {
                found.push(Self(config));
            }
        }
        Ok(found)
    }

    /// It does nothing to a device that has been set up.
    pub fn fail_flushes(&self) -> io::Result<()> {
        let (ConfigSpace { file, bytes: at_boot }, mut command) = (&self.0, [0]);
        file.read_exact_at(&mut command, COMMAND)?;
        if command[0] & MEMORY_ENABLED != 0 {
            return Ok(());
        }
        file.write_all_at(&at_boot[BARS], BARS.start as u64)?;
        file.write_all_at(&[MEMORY_ENABLED], COMMAND)?;
        file.write_all_at(&[NEEDS_RESET], self.0.select(COMMON_CONFIG, DEVICE_STATUS)?)
    }
}
