//! Partitions that only this host's kernel knows of. Nothing is written to the disk.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use crate::check;

/// These are from `linux/blkpg.h`.
const BLKPG: libc::Ioctl = 0x1269;
const ADD: i32 = 1;
const DELETE: i32 = 2;

#[repr(C)]
struct Partition {
    start: u64,
    bytes: u64,
    number: u32,
    unused_names: [u8; 128],
}

#[repr(C)]
struct Request {
    operation: i32,
    flags: i32,
    length: u32,
    partition: *const Partition,
}

pub fn add(disk: impl AsFd, number: u32, start: u64, bytes: u64) -> io::Result<()> {
    call(disk, ADD, &Partition { start, bytes, number, unused_names: [0; 128] })
}

/// Fails with `ResourceBusy` while anything on this host has it open or mounted.
pub fn delete(disk: impl AsFd, number: u32) -> io::Result<()> {
    call(disk, DELETE, &Partition { start: 0, bytes: 0, number, unused_names: [0; 128] })
}

fn call(disk: impl AsFd, operation: i32, partition: &Partition) -> io::Result<()> {
    let length = size_of::<Partition>().try_into().expect("it is small");
    let request = Request { operation, flags: 0, length, partition };
    // SAFETY: the kernel only reads the request and its partition.
    check(unsafe { libc::ioctl(disk.as_fd().as_raw_fd(), BLKPG, &raw const request) }).map(drop)
}
