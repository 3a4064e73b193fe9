//! Deletes whole trees. A guest can nest folders to any depth, so nothing here recurses: a folder
//! is moved to the trash, and the folders that are in it are moved up beside it.

use std::os::fd::OwnedFd;
use std::time::{Duration, SystemTime};

use rustix::fs::renameat;
use rustix::io::{Errno, Result};
use volume_protocol::{Attr, Ownership};

use crate::tree::{Found, Name};
use crate::volume::{Volume, Writer};

/// Another node may still be writing to a file in the trash that has changed more recently.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 3600);

impl Writer<'_> {
    /// Returns the folder's name in the trash. Anything else is deleted at once.
    pub fn throw_away(&self, folder: &OwnedFd, name: &Name) -> Result<Option<Name>> {
        if !self.volume.tree.child(folder, name)?.attr.is(Ownership::FOLDER) {
            return self.remove(folder, name, false).map(|()| None);
        }
        let in_trash = Name::unique();
        renameat(folder, &**name, self.trash()?, &*in_trash).map(|()| Some(in_trash))
    }
}

impl Volume {
    /// Deletes folders that are in the trash. Other changes take turns with this.
    pub fn delete_from_trash(&self, mut folders: Vec<Name>) -> Result<()> {
        let trash = self.tree.trash.as_ref().ok_or(Errno::OPNOTSUPP)?;
        while let Some(name) = folders.pop() {
            let inner = self.throw_away_some(&self.tree.child(trash, &name)?, |_| true)?;
            match self.writer().remove(trash, &name, true) {
                Err(Errno::NOTEMPTY) if inner.is_some() => folders.push(name),
                other => other?,
            }
            folders.extend(inner.into_iter().flatten());
        }
        Ok(())
    }

    /// Deletes what a crash has left in the trash.
    pub fn sweep(&self) -> Result<()> {
        let limit = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() - ABANDONED_AFTER;
        self.clear_trash(|attr| attr.changed.seconds < limit.as_secs().cast_signed())
    }

    /// It leaves a host's folder as it is.
    pub fn delete_all(&self) -> Result<()> {
        if !self.tree.is_volume() {
            return Ok(());
        }
        while let Some(folders) = self.throw_away_some(&self.tree.at(b"", None)?, |_| true)? {
            self.delete_from_trash(folders)?;
        }
        self.clear_trash(|_| true)
    }

    fn clear_trash(&self, is_unwanted: impl Fn(&Attr) -> bool) -> Result<()> {
        let Some(trash) = &self.tree.trash else { return Ok(()) };
        let open = || self.tree.describe(rustix::io::dup(trash)?);
        while let Some(folders) = self.throw_away_some(&open()?, &is_unwanted)? {
            self.delete_from_trash(folders)?;
        }
        Ok(())
    }

    /// Returns the folders that it has moved to the trash, or none if it has found nothing.
    fn throw_away_some(
        &self,
        folder: &Found,
        is_unwanted: impl Fn(&Attr) -> bool,
    ) -> Result<Option<Vec<Name>>> {
        let (entries, writer) = (self.tree.list(folder, 0)?.0, self.writer());
        let mut folders = None;
        for entry in entries.iter().filter(|entry| is_unwanted(&entry.attr)) {
            if let Ok(name) = Name::new(&entry.name) {
                let moved = writer.throw_away(&folder.fd, &name)?;
                folders.get_or_insert_with(Vec::new).extend(moved);
            }
        }
        // Some file systems shrink a folder as it empties.
        if folder.attr.id != self.tree.attr(writer.trash()?)?.id {
            writer.count_growth(folder)?;
        }
        Ok(folders)
    }
}
