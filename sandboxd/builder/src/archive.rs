//! A small tar in memory, by which files are given to a build's guest.

use std::io::{Cursor, Result};

use tar::{Builder, EntryType, Header};

pub struct Archive(Builder<Vec<u8>>);

impl Archive {
    pub fn new() -> Self {
        Self(Builder::new(Vec::new()))
    }

    pub fn add_file(&mut self, path: &str, content: &[u8]) -> Result<()> {
        let mut header = Header::new_gnu();
        header.set_mode(0o644);
        header.set_size(content.len() as u64);
        self.0.append_data(&mut header, path, content)
    }

    pub fn add_symlink(&mut self, path: &str, target: &str) -> Result<()> {
        let mut header = Header::new_gnu();
        header.set_entry_type(EntryType::Symlink);
        header.set_size(0);
        self.0.append_link(&mut header, path, target)
    }

    pub fn finish(self) -> Result<Cursor<Vec<u8>>> {
        self.0.into_inner().map(Cursor::new)
    }
}
