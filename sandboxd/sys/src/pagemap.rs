//! The `PAGEMAP_SCAN` ioctl of `/proc/<pid>/pagemap`.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};

// From linux/fs.h.
const PAGEMAP_SCAN: libc::Ioctl = 0xC060_6610;
const PAGE_IS_FILE: u64 = 1 << 2;
const PAGE_IS_PRESENT: u64 = 1 << 3;
const PAGE_IS_SWAPPED: u64 = 1 << 4;

/// `struct pm_scan_arg`.
#[repr(C)]
#[derive(Default)]
struct Scan {
    size: u64,
    flags: u64,
    start: u64,
    end: u64,
    walk_end: u64,
    found: u64,
    found_capacity: u64,
    max_pages: u64,
    inverted: u64,
    all_of: u64,
    any_of: u64,
    reported: u64,
}

/// Finds the ranges within `addresses` whose pages are anonymous, in RAM or in swap. Fails with
/// ENOTTY before Linux 6.7.
///
/// The kernel visits only the page tables that exist, so the time doesn't grow with the range.
pub fn anonymous_ranges(pagemap: impl AsFd, addresses: Range<u64>) -> io::Result<Vec<Range<u64>>> {
    // Each is a `struct page_region`: start, end and categories.
    let (mut batch, mut found) = ([[0_u64; 3]; 512], Vec::new());
    let mut scan = Scan {
        size: size_of::<Scan>() as u64,
        start: addresses.start,
        end: addresses.end,
        found_capacity: batch.len() as u64,
        inverted: PAGE_IS_FILE,
        all_of: PAGE_IS_FILE,
        any_of: PAGE_IS_PRESENT | PAGE_IS_SWAPPED,
        ..Scan::default()
    };
    while scan.start < scan.end {
        scan.found = batch.as_mut_ptr() as u64;
        // SAFETY: the kernel writes `scan`, and at most `found_capacity` regions to `batch`.
        let count =
            unsafe { libc::ioctl(pagemap.as_fd().as_raw_fd(), PAGEMAP_SCAN, &raw mut scan) };
        let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
        found.extend(batch[..count].iter().map(|&[start, end, _]| start..end));
        // Some kernels report a `walk_end` that lies before the last region's end.
        scan.start = scan.walk_end.max(found.last().map_or(0, |last| last.end));
    }
    Ok(found)
}
