//! Unpacks a tar that a guest has written.

use std::cell::Cell;
use std::fs::{self, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

/// The library reads a name or an attribute at once, however long it claims to be.
const MAX_HEADER_BYTES: usize = 128 << 10;

struct Rationed<'a, R> {
    source: R,
    left: &'a Cell<usize>,
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        let left = self.left.get().checked_sub(count);
        self.left.set(left.ok_or_else(|| io::Error::other("a header in the archive is too long"))?);
        Ok(count)
    }
}

/// The library writes nothing outside `folder`, and keeps no owner, set-id bit or device.
pub fn unpack(mut source: impl Read, folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let left = Cell::new(MAX_HEADER_BYTES);
    let mut archive = tar::Archive::new(Rationed { source: &mut source, left: &left });
    archive.set_mask(0o022);
    for entry in archive.entries()? {
        let mut entry = entry?;
        left.set(usize::MAX);
        if entry.unpack_in(folder)? && entry.header().entry_type().is_dir() {
            // What lies in a read-only folder is yet to come.
            let name = entry.path()?;
            let name: PathBuf =
                name.components().filter(|it| matches!(it, Component::Normal(_))).collect();
            let path = folder.join(name);
            let facts = fs::symlink_metadata(&path)?;
            if facts.is_dir() {
                fs::set_permissions(
                    &path,
                    Permissions::from_mode(facts.permissions().mode() | 0o700),
                )?;
            }
        }
        left.set(MAX_HEADER_BYTES);
    }
    io::copy(&mut source, &mut io::sink()).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endless_name_is_refused() {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(tar::EntryType::GNULongName);
        header.set_size(1 << 40);
        header.set_cksum();
        let archive = header.as_bytes().chain(io::repeat(b'a'));
        let error = unpack(archive, tempfile::tempdir().unwrap().path()).unwrap_err();
        assert!(error.to_string().contains("too long"), "{error}");
    }
}
