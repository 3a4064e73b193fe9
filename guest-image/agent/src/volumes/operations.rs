//! What the kernel's requests about names, attributes and content come to, on the server and in the
//! table of nodes.

use std::time::{Duration, Instant};

use rustix::io::{Errno, Result};
use volume_protocol::{Answer, Attr, Changes, File, Listed, Ownership, RenameMode, Request};

use super::client::{Client, Listing};
use super::nodes::{Lease, Link, Node, Nodes, UNLEASED_TIME};

/// Less than it takes to learn from another sandbox that it has made a file.
const MOMENT: Duration = Duration::from_millis(2);

/// What the kernel is told of a file, and for how long that holds.
pub struct Described {
    pub attr: Attr,
    pub generation: u64,
    pub time: Duration,
}

impl From<&Node> for Described {
    fn from(node: &Node) -> Self {
        let time = node.time_left().unwrap_or_default();
        Self { attr: node.attr, generation: node.generation, time }
    }
}

impl Client {
    /// That a name is missing is not cached, so another client's new file is seen at once. There is
    /// one exception, for programs that check a name just before they create it.
    pub fn look_up(&mut self, link: &Link) -> Result<Described> {
        if self.missing.take().is_some_and(|(name, at)| name == *link && at.elapsed() < MOMENT) {
            return Err(Errno::NOENT);
        }
        let (request, asked_at) = (Request::Lookup(self.entry(link)?), Instant::now());
        let found = self.find(link, request);
        if let Err(Errno::NOENT) = found {
            self.nodes.remove_link(link);
            self.missing = self.lease.map(|_| (link.clone(), asked_at));
        }
        found
    }

    pub fn make(
        &mut self,
        link: &Link,
        ownership: Ownership,
        target: &[u8],
        handle: Option<u64>,
    ) -> Result<Described> {
        let (entry, target) = (self.entry(link)?, target.to_vec().into());
        let made = self.find(link, Request::Make { entry, ownership, target, handle })?;
        handle.into_iter().for_each(|handle| self.add_handle(handle, made.attr.id, true));
        Ok(made)
    }

    pub fn link(&mut self, inode: u64, link: &Link) -> Result<Described> {
        let entry = self.entry(link)?;
        let attr = self.attr_of(inode, |file| Request::Link { file, entry: entry.clone() })?;
        Ok(self.nodes.remember(link.clone(), attr, self.lease).into())
    }

    fn find(&mut self, link: &Link, request: Request) -> Result<Described> {
        let attr = self.attr(request)?;
        Ok(self.nodes.remember(link.clone(), attr, self.lease).into())
    }

    pub fn remove(&mut self, link: &Link, is_folder: bool) -> Result<()> {
        let entry = self.entry(link)?;
        self.call(Request::Remove { entry, is_folder }).map(|_| self.nodes.unlink(link))
    }

    pub fn rename(&mut self, from: &Link, to: &Link, mode: RenameMode) -> Result<()> {
        let request = Request::Rename { from: self.entry(from)?, to: self.entry(to)?, mode };
        self.call(request)?;
        self.nodes.rename(from.clone(), to.clone(), mode == RenameMode::Exchange);
        Ok(())
    }

    pub fn describe(&mut self, inode: u64) -> Result<Described> {
        let node = self.node(inode)?;
        // A removed folder may still be a process's working folder.
        let is_gone = node.is_deleted() && node.handles.is_empty();
        if node.time_left().is_none() && !is_gone {
            self.attr_of(inode, Request::Stat)?;
        }
        self.node(inode).map(|node| (&*node).into())
    }

    pub fn change(&mut self, inode: u64, handle: Option<u64>, it: Changes) -> Result<Described> {
        match handle.map(|handle| self.usable(handle).map(|open| (handle, open.writes))) {
            Some(Ok((handle, true))) => self.attr(Request::Change(File::Handle(handle), it)),
            Some(Err(error)) => Err(error),
            _ => self.attr_of(inode, |file| Request::Change(file, it)),
        }?;
        self.describe(inode)
    }

    /// It asks the server whether the path still leads to this file, however fresh our names are.
    pub fn open(&mut self, inode: u64, writes: bool) -> Result<u64> {
        let node = self.node(inode)?;
        let (id, links, handle) = (node.attr.id, node.links.clone(), self.new_handle());
        // The kernel doesn't say which of several names it has used.
        for link in links.iter().filter(|_| links.len() > 1) {
            let file = self.nodes.file_at(link, id);
            if let Some(Err(error)) = file.map(|file| self.attr(Request::Stat(file))) {
                self.nodes.remove_link(link);
                return Err(error);
            }
        }
        let file = match links.is_empty() {
            // It is being opened through /proc.
            true => File::Handle(self.any_handle(inode).ok_or(Errno::STALE)?),
            false => self.file(inode)?,
        };
        self.attr(Request::Open { file, handle, writes })?;
        self.add_handle(handle, id, writes);
        Ok(handle)
    }

    pub fn write(&mut self, handle: u64, offset: Option<u64>, data: &[u8]) -> Result<()> {
        self.usable(handle)?;
        self.attr(Request::Write { handle, offset, data: data.to_vec().into() }).map(drop)
    }

    pub fn sync(&mut self, handle: u64) -> Result<()> {
        self.usable(handle)?;
        self.call(Request::Sync(File::Handle(handle))).map(drop)
    }

    /// Fails if the file could not grow to this size now. It reserves nothing.
    pub fn check_room(&mut self, handle: u64, size: u64) -> Result<()> {
        self.usable(handle)?;
        let has = self.attr(Request::Stat(File::Handle(handle)))?.size.next_multiple_of(4096);
        match self.call(Request::Space)? {
            Answer::Space { free_bytes, .. } if size.saturating_sub(has) <= free_bytes => Ok(()),
            _ => Err(Errno::DQUOT),
        }
    }

    /// Takes the setuid and setgid bits off a file that an unprivileged user writes to.
    pub fn drop_privileges(&mut self, inode: u64, handle: u64) -> Result<bool> {
        let mode = self.node(inode)?.attr.ownership.mode;
        let bits = mode & if mode & 0o010 == 0 { 0o4000 } else { 0o6000 };
        if bits != 0 {
            let changes = Changes { permissions: Some(mode & !bits), ..Changes::default() };
            self.change(inode, Some(handle), changes)?;
        }
        Ok(bits != 0)
    }

    /// Makes a file longer, if it is shorter.
    pub fn extend(&mut self, inode: u64, handle: u64, size: u64) -> Result<()> {
        self.usable(handle)?;
        if self.attr(Request::Stat(File::Handle(handle)))?.size < size {
            self.change(inode, Some(handle), Changes { size: Some(size), ..Changes::default() })?;
        }
        Ok(())
    }

    pub fn start_listing(&mut self, folder: u64) -> Result<()> {
        if self.node(folder)?.is_deleted() { Ok(()) } else { self.fetch_listing(folder, 0) }
    }

    /// Passes on some of the entries that follow `offset`, until `add` says that it is full.
    pub fn list(
        &mut self,
        folder: u64,
        offset: u64,
        mut add: impl FnMut(&mut Nodes, &Listed, Lease) -> bool,
    ) -> Result<()> {
        let cached = self.listing.as_ref().and_then(|listing| listing.position(folder, offset));
        if cached.is_none() {
            self.fetch_listing(folder, offset)?;
        }
        let listing = self.listing.as_mut().ok_or(Errno::IO)?;
        listing.is_unread = false;
        let mut rest = listing.entries[cached.unwrap_or(0)..].iter();
        rest.any(|entry| add(&mut self.nodes, entry, listing.lease));
        Ok(())
    }

    fn fetch_listing(&mut self, folder: u64, offset: u64) -> Result<()> {
        let request = Request::List { folder: self.file(folder)?, offset };
        let Answer::Listing { entries, is_last } = self.call(request)? else {
            return Err(Errno::IO);
        };
        let (lease, is_unread, fetched_at) = (self.lease, offset == 0, Instant::now());
        self.listing = Some(Listing { folder, entries, is_last, is_unread, lease, fetched_at });
        Ok(())
    }
}

impl Listing {
    /// Where the entries after `offset` start, if this has them and is fresh.
    fn position(&self, folder: u64, offset: u64) -> Option<usize> {
        let next = match offset {
            0 => self.is_unread.then_some(0)?,
            _ => self.entries.iter().position(|entry| entry.offset == offset)? + 1,
        };
        let is_fresh = self.folder == folder && self.fetched_at.elapsed() < UNLEASED_TIME;
        (is_fresh && (self.is_last || next < self.entries.len())).then_some(next)
    }
}
