//! A mount's connection to its server, with all that must be rebuilt on a new one.

use std::collections::{HashMap, HashSet};
use std::io::{BufReader, Write};
use std::net::TcpStream;
use std::time::Instant;

use rustix::io::{Errno, Result};
use volume_protocol::{
    Answer, Attr, Entry, File, FileId, Listed, Lock, LockOwner, Reply, Request, encode, read_frame,
};

use super::nodes::{Lease, Link, Node, Nodes};

/// The connection broke, and the operation may be tried again on the next one.
pub const TRY_AGAIN: Errno = Errno::CONNRESET;

#[derive(Default)]
pub struct Client {
    stream: Option<BufReader<TcpStream>>,
    /// How many it has had.
    pub connections: u64,
    /// That of the last reply.
    pub lease: Lease,
    /// The lease under which all names and attributes that the kernel caches are known to be right.
    pub names_lease: Lease,
    pub nodes: Nodes,
    pub handles: HashMap<u64, Handle>,
    last_handle: u64,
    /// By the file's inode number.
    pub locks: HashMap<(u64, LockOwner), HeldLocks>,
    /// The kernel takes a listing in smaller parts than the server sends.
    pub listing: Option<Listing>,
    /// The name that the last request has not found, and when that was made.
    pub missing: Option<(Link, Instant)>,
    /// Closes that travel with the next request, since a packet of their own costs as much as that.
    unsent: Vec<u8>,
    /// The handles of files whose exclusive locks are lost. Until they are closed, nothing may be
    /// changed: such a lock may guard any file.
    pub lost_locks: HashSet<u64>,
}

pub struct Handle {
    pub id: FileId,
    pub writes: bool,
    /// What each use fails with, since it could not be rebuilt.
    pub failure: Option<Errno>,
}

pub struct HeldLocks {
    pub handle: u64,
    pub ranges: Vec<Lock>,
}

pub struct Listing {
    pub folder: u64,
    pub entries: Vec<Listed>,
    pub is_last: bool,
    /// Whether it starts at the folder's start, and nobody has read from it yet.
    pub is_unread: bool,
    pub lease: Lease,
    pub fetched_at: Instant,
}

impl Client {
    pub fn is_connected(&self) -> bool {
        self.stream.is_some()
    }

    pub fn disconnect(&mut self) {
        (self.stream, self.listing, self.missing) = (None, None, None);
        self.unsent.clear();
    }

    /// Opens all files again on the new connection.
    pub fn connect(&mut self, stream: TcpStream) -> Result<()> {
        self.disconnect();
        self.stream = Some(BufReader::with_capacity(32 << 10, stream));
        self.connections += 1;
        let usable = self.handles.iter().filter(|(_, open)| open.failure.is_none());
        let usable: Vec<_> = usable.map(|(&handle, it)| (handle, it.id, it.writes)).collect();
        for (handle, id, writes) in usable {
            let failure = match self.reopen(handle, id, writes) {
                Err(TRY_AGAIN) => return Err(TRY_AGAIN),
                reopened => reopened.err(),
            };
            self.handles.entry(handle).and_modify(|open| open.failure = failure);
        }
        Ok(())
    }

    fn reopen(&mut self, handle: u64, id: FileId, writes: bool) -> Result<Attr> {
        let open = |this: &mut Self, file| this.attr(Request::Open { file, handle, writes });
        match self.file(id.inode).and_then(|file| open(self, file)) {
            // Another client may have moved it.
            Err(Errno::STALE) if !self.node(id.inode)?.is_deleted() => {
                let path = self.data(Request::Find(id))?.into();
                open(self, File::Path { path, id: Some(id) })
            }
            other => other,
        }
    }

    pub fn call(&mut self, request: Request) -> Result<Answer> {
        if request.writes() && !self.lost_locks.is_empty() {
            return Err(Errno::IO);
        }
        self.missing = None;
        let stream = self.stream.as_mut().ok_or(TRY_AGAIN)?;
        let frames = match std::mem::take(&mut self.unsent) {
            closes if closes.is_empty() => encode(&request),
            closes => [closes, encode(&request)].concat(),
        };
        let sent = stream.get_mut().write_all(&frames);
        let is_sent = sent.is_ok();
        let Ok(Reply { answer, folders, lease }) = sent.and_then(|()| read_frame(stream)) else {
            self.disconnect();
            return Err(if !is_sent || request.can_repeat() { TRY_AGAIN } else { Errno::IO });
        };
        self.lease = lease.map(|number| (self.connections, number));
        folders.into_iter().for_each(|attr| self.nodes.update(attr, self.lease));
        self.listing.take_if(|_| request.writes());
        // No errno of the server's may pass for ours, or for none.
        let valid = |&code: &i32| (1..512).contains(&code) && code != TRY_AGAIN.raw_os_error();
        answer.map_err(|code| Some(code).filter(valid).map_or(Errno::IO, Errno::from_raw_os_error))
    }

    /// Makes a request that is answered with attributes, and caches those.
    pub fn attr(&mut self, request: Request) -> Result<Attr> {
        let Answer::Attr(attr) = self.call(request)? else { return Err(Errno::IO) };
        self.nodes.update(attr, self.lease);
        Ok(attr)
    }

    pub fn data(&mut self, request: Request) -> Result<Vec<u8>> {
        let Answer::Data(data) = self.call(request)? else { return Err(Errno::IO) };
        Ok(data.into_vec())
    }

    /// Makes a request about a file by its path. If that is gone, one of its handles stands in.
    pub fn attr_of(&mut self, inode: u64, request: impl Fn(File) -> Request) -> Result<Attr> {
        match self.file(inode).and_then(|file| self.attr(request(file))) {
            Err(Errno::STALE) => {
                let handle = self.any_handle(inode).ok_or(Errno::STALE)?;
                self.attr(request(File::Handle(handle)))
            }
            other => other,
        }
    }

    /// One that is open for writing, if there is such.
    pub fn any_handle(&mut self, inode: u64) -> Option<u64> {
        let all = self.nodes.get(inode)?.handles.iter();
        let usable = all.filter_map(|it| Some((self.handles.get(it)?, *it)));
        let usable = usable.filter(|(open, _)| open.failure.is_none());
        usable.max_by_key(|(open, _)| open.writes).map(|(_, handle)| handle)
    }

    /// `ESTALE` makes the kernel look the whole path up again.
    pub fn file(&self, inode: u64) -> Result<File> {
        self.nodes.file(inode).ok_or(Errno::STALE)
    }

    pub fn node(&mut self, inode: u64) -> Result<&mut Node> {
        self.nodes.get(inode).ok_or(Errno::STALE)
    }

    pub fn entry(&mut self, (folder, name): &Link) -> Result<Entry> {
        if self.node(*folder)?.is_deleted() {
            return Err(Errno::NOENT);
        }
        Ok(Entry { folder: self.file(*folder)?, name: name.clone().into() })
    }

    pub fn usable(&self, handle: u64) -> Result<&Handle> {
        let open = self.handles.get(&handle).ok_or(Errno::BADF)?;
        open.failure.map_or(Ok(open), Err)
    }

    pub fn new_handle(&mut self) -> u64 {
        self.last_handle += 1;
        self.last_handle
    }

    pub fn add_handle(&mut self, handle: u64, id: FileId, writes: bool) {
        self.handles.insert(handle, Handle { id, writes, failure: None });
        self.nodes.get(id.inode).into_iter().for_each(|node| node.handles.push(handle));
    }

    /// A file keeps its space until the server has closed it. So that waits only while nobody can
    /// have deleted the file, and a recall ends the wait.
    pub fn remove_handle(&mut self, handle: u64) {
        self.lost_locks.remove(&handle);
        let node = self.handles.remove(&handle).and_then(|it| self.nodes.get(it.id.inode));
        let can_wait = node.is_some_and(|node| {
            node.handles.retain(|&other| other != handle);
            !node.is_deleted() && node.content_lease == self.lease && self.lease.is_some()
        });
        self.unsent.extend(encode(&Request::Close(handle)));
        if !can_wait {
            self.send_closes();
        }
    }

    pub fn end_lease(&mut self) {
        (self.lease, self.listing, self.missing) = (None, None, None);
        self.send_closes();
    }

    fn send_closes(&mut self) {
        let closes = std::mem::take(&mut self.unsent);
        if self.stream.as_mut().is_some_and(|it| it.get_mut().write_all(&closes).is_err()) {
            self.disconnect();
        }
    }

    /// Says whether the kernel's caches of this file are known to be right, as of the last reply.
    /// If not, the caller must have them dropped.
    pub fn renew_content(&mut self, inode: u64) -> bool {
        let lease = self.lease;
        let old =
            self.nodes.get(inode).and_then(|it| std::mem::replace(&mut it.content_lease, lease));
        old.is_some() && old == lease
    }
}
