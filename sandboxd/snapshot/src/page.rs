//! Memory is mapped, compared and stored in pages of this size.

pub(crate) const PAGE_BYTES: usize = 4096;
pub(crate) const PAGE: u64 = PAGE_BYTES as u64;
pub(crate) type Page = [u8; PAGE_BYTES];
