//! QEMU saves nothing of a virtio-pmem device, so a restored guest has one that was never set up.
//! Its memory is still there, but a flush waits for ever, and Linux flushes before each reboot.
//!
//! The driver fails a flush at once if the device says that it needs a reset. So after a restore we
//! map the device's registers again and set that bit. A read-only layer has nothing to flush.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;

/// The vendor and device of virtio-pmem, and the subsystem that only QEMU gives it.
const PMEM_IDS: [u8; 4] = [0xf4, 0x1a, 0x5b, 0x10];
const QEMU_IDS: [u8; 4] = [0xf4, 0x1a, 0x00, 0x11];
// Places in PCI's configuration space.
const COMMAND: u64 = 0x04;
const MEMORY_ENABLED: u8 = 2;
const BARS: std::ops::Range<usize> = 0x10..0x28;
const SUBSYSTEM: std::ops::Range<usize> = 0x2c..0x30;
const FIRST_CAPABILITY: usize = 0x34;
const VENDOR_CAPABILITY: u8 = 9;
// From the virtio specification, 4.1.4.
const COMMON_CONFIG: u8 = 1;
const ACCESS_WINDOW: u8 = 5;
const DEVICE_STATUS: u32 = 0x14;
const NEEDS_RESET: u8 = 0x40;

pub struct QemuPmem {
    config: File,
    at_boot: [u8; 256],
}

impl QemuPmem {
    pub fn find_all() -> io::Result<Vec<Self>> {
        let mut found = Vec::new();
        for device in fs::read_dir("/sys/bus/pci/devices")? {
            let config =
                File::options().read(true).write(true).open(device?.path().join("config"))?;
            let mut at_boot = [0; 256];
            config.read_exact_at(&mut at_boot, 0)?;
            if at_boot.starts_with(&PMEM_IDS) && at_boot[SUBSYSTEM] == QEMU_IDS {
                found.push(Self { config, at_boot });
            }
        }
        Ok(found)
    }

    /// It does nothing to a device that has been set up.
    pub fn fail_flushes(&self) -> io::Result<()> {
        let mut command = [0];
        self.config.read_exact_at(&mut command, COMMAND)?;
        if command[0] & MEMORY_ENABLED != 0 {
            return Ok(());
        }
        self.config.write_all_at(&self.at_boot[BARS], BARS.start as u64)?;
        self.config.write_all_at(&[MEMORY_ENABLED], COMMAND)?;

        // A capability has a BAR's number at 4, an offset at 8 and a length at 12. The window
        // passes what is written at 16 on to the place that those name.
        let (common, window) = (self.capability(COMMON_CONFIG)?, self.capability(ACCESS_WINDOW)?);
        let offset =
            u32::from_le_bytes(std::array::from_fn(|byte| self.at_boot[common + 8 + byte]));
        let write = |at: usize, bytes: &[u8]| self.config.write_all_at(bytes, (window + at) as u64);
        write(4, &[self.at_boot[common + 4]])?;
        write(8, &(offset + DEVICE_STATUS).to_le_bytes())?;
        write(12, &1_u32.to_le_bytes())?;
        write(16, &[NEEDS_RESET])
    }

    fn capability(&self, kind: u8) -> io::Result<usize> {
        let linked_from = |at: usize| Some(usize::from(self.at_boot[at])).filter(|&next| next != 0);
        std::iter::successors(linked_from(FIRST_CAPABILITY), |at| linked_from(at + 1))
            .find(|&at| (self.at_boot[at], self.at_boot[at + 3]) == (VENDOR_CAPABILITY, kind))
            .ok_or_else(|| io::Error::other(format!("it lacks virtio's capability {kind}")))
    }
}
