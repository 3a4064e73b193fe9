//! Parses a process's list of mappings, which says where a VMM has mapped a template's files.

use std::ops::Range;

/// The kernel appends this to a mapped file's path if the file was unlinked on the host.
pub(crate) const DELETED: &str = " (deleted)";

/// One line of `/proc/<pid>/maps`.
#[derive(Debug, PartialEq)]
pub(crate) struct Mapping<'a> {
    pub addresses: Range<u64>,
    pub offset: u64,
    pub path: &'a str,
}

impl<'a> Mapping<'a> {
    pub fn parse(line: &'a str) -> Option<Self> {
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let mut fields = line.splitn(6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let addresses = hex(start)?..hex(end)?;
        let offset = hex(fields.nth(1)?)?;
        Some(Self { addresses, offset, path: fields.nth(2).unwrap_or_default().trim() })
    }

    /// The file's name, if it lies directly in `folder`.
    pub fn file_in(&self, folder: &str) -> Option<&'a str> {
        Some(self.path.strip_prefix(folder)?.strip_prefix('/')?.trim_end_matches(DELETED))
    }
}
