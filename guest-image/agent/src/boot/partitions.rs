//! Divides a device among the layers that lie on it. It has no partition table.
#![expect(unsafe_code, reason = "this ioctl has no safe wrapper")]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};

// From linux/blkpg.h.
const BLKPG: libc::Ioctl = 0x1269;
const BLKPG_ADD_PARTITION: libc::c_int = 1;

#[repr(C)]
struct Request {
    operation: libc::c_int,
    flags: libc::c_int,
    length: libc::c_int,
    partition: *const Partition,
}

#[repr(C)]
struct Partition {
    start: u64,
    bytes: u64,
    number: libc::c_int,
    unused_names: [u8; 128],
}

/// Adds partitions of these lengths, with no gaps, and returns their paths.
pub fn add(device: &str, lengths: &[u64]) -> Result<Vec<String>> {
    let (file, mut start) = (File::open(device)?, 0);
    let add = |(number, &bytes)| {
        let partition = Partition { start, bytes, number, unused_names: [0; 128] };
        let length = size_of::<Partition>().try_into()?;
        let request = Request {
            operation: BLKPG_ADD_PARTITION,
            flags: 0,
            length,
            partition: &raw const partition,
        };
        start += bytes;
        // SAFETY: the kernel reads the request, and the partition that it points to.
        match unsafe { libc::ioctl(file.as_raw_fd(), BLKPG, &raw const request) } {
            0 => Ok(format!("{device}p{number}")),
            _ => Err(io::Error::last_os_error()).context("adding a partition"),
        }
    };
    (1..).zip(lengths).map(add).collect()
}
