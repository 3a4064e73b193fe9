//! Parses a process's list of mappings, which says where a VMM has mapped a template's files.

use std::ops::Range;

use crate::files;
use crate::pack_store::PACKS;
use crate::pool::PART_SUFFIX;

/// The kernel appends this to a mapped file's path if the file was unlinked on the host.
const DELETED: &str = " (deleted)";

/// One line of `/proc/<pid>/maps`.
#[derive(Debug, PartialEq)]
pub(crate) struct Mapping<'a> {
    pub addresses: Range<u64>,
    pub offset: u64,
    /// Its device and its inode.
    pub inode: [&'a str; 2],
    pub path: &'a str,
}

impl<'a> Mapping<'a> {
    pub fn parse(line: &'a str) -> Option<Self> {
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let mut fields = line.splitn(6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let addresses = hex(start)?..hex(end)?;
        let offset = hex(fields.nth(1)?)?;
        let inode = [fields.next()?, fields.next()?];
        Some(Self { addresses, offset, inode, path: fields.next().unwrap_or_default().trim() })
    }

    /// The id of the pack that it maps, if any.
    pub fn pack(&self) -> Option<&'a str> {
        let (folder, name) = self.path.trim_end_matches(DELETED).rsplit_once('/')?;
        (folder.rsplit('/').next() == Some(PACKS)).then_some(name)
    }

    /// Whether it is of a kind that lies over a part of the guest's memory file.
    pub fn is_extent(&self) -> bool {
        let name = self.path.trim_end_matches(DELETED).rsplit('/').next().unwrap_or_default();
        self.pack().is_some() || name.ends_with(PART_SUFFIX) || name == files::MEMORY
    }

    /// The file's name, if it lies directly in `folder`.
    pub fn file_in(&self, folder: &str) -> Option<&'a str> {
        Some(self.path.strip_prefix(folder)?.strip_prefix('/')?.trim_end_matches(DELETED))
    }
}
