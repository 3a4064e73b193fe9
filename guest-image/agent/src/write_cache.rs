//! Turns the disk's write cache off and on, in the device itself.
//!
//! The kernel's `cache_type` does the same, but it first freezes the disk's queue, which takes an
//! RCU grace period of some 10 ms each way. The kernel goes on sending flushes, which does no harm.

use std::io;
use std::os::unix::fs::FileExt;

use crate::virtio_pci::{ConfigSpace, DEVICE_CONFIG};

/// The field `writeback` of a `struct virtio_blk_config`.
const WRITEBACK: u32 = 32;

pub struct WriteCache(ConfigSpace);

impl WriteCache {
    pub fn of_disk() -> io::Result<Self> {
        ConfigSpace::open("/sys/block/vda/device/../config").map(Self)
    }

    /// Returns whether it was on before.
    pub fn set(&self, is_on: bool) -> io::Result<bool> {
        let (file, place) = (&self.0.file, self.0.select(DEVICE_CONFIG, WRITEBACK)?);
        let read = || {
            let mut byte = [0];
            file.read_exact_at(&mut byte, place).map(|()| byte == [1])
        };
        let was_on = read()?;
        file.write_all_at(&[is_on.into()], place)?;
        match read()? == is_on {
            true => Ok(was_on),
            false => Err(io::Error::other("the disk did not switch its write cache")),
        }
    }
}
