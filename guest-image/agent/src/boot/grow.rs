//! Enlarges the file system of a disk that has grown since the guest last ran.
#![expect(unsafe_code, reason = "this ioctl has no safe wrapper")]

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};

const BLOCK_BYTES: u64 = 4096;
/// The place of `s_blocks_count_lo`, which is the whole count below 16 TiB.
const BLOCK_COUNT_OFFSET: u64 = 1024 + 4;
const EXT4_IOC_RESIZE_FS: libc::Ioctl = libc::_IOW::<u64>(b'f' as u32, 16);

pub fn grow_to_fill(device: &str, mount_point: &str) -> Result<()> {
    let (mut device, mut count) = (File::open(device)?, [0; 4]);
    device.read_exact_at(&mut count, BLOCK_COUNT_OFFSET)?;
    let blocks = device.seek(SeekFrom::End(0))? / BLOCK_BYTES;
    if blocks <= u32::from_le_bytes(count).into() {
        return Ok(());
    }
    let top = File::open(mount_point)?;
    // SAFETY: the kernel reads one u64.
    match unsafe { libc::ioctl(top.as_raw_fd(), EXT4_IOC_RESIZE_FS, &raw const blocks) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()).context("enlarging the disk's file system"),
    }
}
