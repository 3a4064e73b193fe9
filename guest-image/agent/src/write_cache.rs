//! Turns the disk's write cache off and on, in the device itself.
//!
//! The kernel's `cache_type` does the same, but it first freezes the disk's queue, which takes an
//! RCU grace period of some 10 ms each way. So this goes through the window that a virtio device
//! has in its PCI configuration space (virtio 1.2, section 4.1.4.9). The kernel goes on sending
//! flushes, which does no harm.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

const CONFIG_SPACE: &str = "/sys/block/vda/device/../config";
const FIRST_CAPABILITY: usize = 0x34;
const VENDOR_CAPABILITY: u8 = 9;
const DEVICE_CONFIG: u8 = 4;
const WINDOW: u8 = 5;
// The fields of a `struct virtio_pci_cfg_cap`.
const BAR: u64 = 4;
const OFFSET: u64 = 8;
const LENGTH: u64 = 12;
const DATA: u64 = 16;
/// The field `writeback` of a `struct virtio_blk_config`.
const WRITEBACK: u32 = 32;

pub struct WriteCache {
    config_space: File,
    window: u64,
    /// Where the device has its `writeback` field.
    bar: u8,
    offset: u32,
}

impl WriteCache {
    pub fn of_disk() -> io::Result<Self> {
        let config_space = File::options().read(true).write(true).open(CONFIG_SPACE)?;
        let mut bytes = [0; 256];
        config_space.read_exact_at(&mut bytes, 0)?;
        let find = |kind| {
            let next = |&at: &usize| Some(usize::from(bytes[at + 1])).filter(|&next| next != 0);
            std::iter::successors(Some(bytes[FIRST_CAPABILITY].into()), next)
                .find(|&at| bytes[at] == VENDOR_CAPABILITY && bytes[at + 3] == kind)
                .ok_or_else(|| io::Error::other(format!("the disk lacks the capability {kind}")))
        };
        let (window, device) = (find(WINDOW)? as u64, find(DEVICE_CONFIG)? as u64);
        let (mut bar, mut offset) = ([0], [0; 4]);
        config_space.read_exact_at(&mut bar, device + BAR)?;
        config_space.read_exact_at(&mut offset, device + OFFSET)?;
        let offset = u32::from_le_bytes(offset) + WRITEBACK;
        Ok(Self { config_space, window, bar: bar[0], offset })
    }

    /// Returns whether it was on before.
    pub fn set(&self, is_on: bool) -> io::Result<bool> {
        let write =
            |field, bytes: &[u8]| self.config_space.write_all_at(bytes, self.window + field);
        let read = || {
            let mut byte = [0];
            self.config_space.read_exact_at(&mut byte, self.window + DATA).map(|()| byte == [1])
        };
        write(BAR, &[self.bar])?;
        write(OFFSET, &self.offset.to_le_bytes())?;
        write(LENGTH, &1_u32.to_le_bytes())?;
        let was_on = read()?;
        write(DATA, &[is_on.into()])?;
        match read()? == is_on {
            true => Ok(was_on),
            false => Err(io::Error::other("the disk did not switch its write cache")),
        }
    }
}
