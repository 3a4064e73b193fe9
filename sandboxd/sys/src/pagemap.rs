//! Reads `/proc/<pid>/pagemap`, which says what backs each page of a process.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileExt;

const PAGE: u64 = 4096;
/// How much of an address range is listed at a time.
const STRETCH_BYTES: u64 = 256 << 20;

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

/// What the kernel says of one page. The bits are from its admin-guide/mm/pagemap.
#[derive(Clone, Copy, Debug)]
pub struct Entry(u64);

impl Entry {
    pub fn is_present(self) -> bool {
        self.0 & 1 << 63 != 0
    }

    /// Whether no other mapping has this page, as the child of a fork would.
    pub fn is_exclusive(self) -> bool {
        self.0 & 1 << 56 != 0
    }

    fn is_anonymous(self) -> bool {
        let (is_swapped, is_file) = (self.0 & 1 << 62 != 0, self.0 & 1 << 61 != 0);
        (self.is_present() || is_swapped) && !is_file
    }
}

/// Each page's address and entry.
pub fn entries(
    pagemap: &File,
    addresses: Range<u64>,
) -> io::Result<impl Iterator<Item = (u64, Entry)> + use<>> {
    let count =
        usize::try_from((addresses.end - addresses.start) / PAGE).map_err(io::Error::other)?;
    let mut entries = vec![[0; 8]; count];
    pagemap.read_exact_at(entries.as_flattened_mut(), addresses.start / PAGE * 8)?;
    let pages = (0..).map(move |page| addresses.start + page * PAGE);
    Ok(pages.zip(entries.into_iter().map(|bytes| Entry(u64::from_ne_bytes(bytes)))))
}

/// Finds the ranges within `addresses` whose pages are anonymous, in RAM or in swap.
pub fn anonymous_ranges(pagemap: &File, addresses: Range<u64>) -> io::Result<Vec<Range<u64>>> {
    match scan_for_anonymous(pagemap, addresses.clone()) {
        Err(error) if error.raw_os_error() == Some(libc::ENOTTY) => {
            list_anonymous(pagemap, addresses)
        }
        other => other,
    }
}

/// The way for kernels before 6.7, which reads the entry of every page.
pub fn list_anonymous(pagemap: &File, addresses: Range<u64>) -> io::Result<Vec<Range<u64>>> {
    let (mut found, mut start) = (Vec::<Range<u64>>::new(), addresses.start);
    while start < addresses.end {
        let end = addresses.end.min(start + STRETCH_BYTES);
        for (address, _) in entries(pagemap, start..end)?.filter(|it| it.1.is_anonymous()) {
            match found.last_mut() {
                Some(last) if last.end == address => last.end += PAGE,
                _ => found.push(address..address + PAGE),
            }
        }
        start = end;
    }
    Ok(found)
}

/// The kernel visits only the page tables that exist, so the time doesn't grow with the range.
fn scan_for_anonymous(pagemap: impl AsFd, addresses: Range<u64>) -> io::Result<Vec<Range<u64>>> {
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
