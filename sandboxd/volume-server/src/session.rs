//! One client's connection: its handles and its locks, and the answer to each of its requests.

use std::collections::HashMap;
use std::io::{self, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::fs::{fstatvfs, fsync};
use rustix::io::{Errno, Result, dup};
use volume_protocol::{
    Answer, Attr, Entry, File, FileId, MAX_DATA_BYTES, Ownership, Reply, Request, encode,
    read_frame,
};

use crate::files::Place;
use crate::leases::Lease;
use crate::locks::Locks;
use crate::tree::{Found, Name, read};
use crate::volume::{Handle, Volume, Writer};

const MAX_HANDLES: usize = 16_384;
/// How long one client may spend on searching for files that have moved.
const SEARCH_TIME: Duration = Duration::from_secs(20);

#[derive(Debug)]
pub struct Session<'a> {
    volume: &'a Volume,
    is_writable: bool,
    lease: Option<Arc<Lease>>,
    handles: HashMap<u64, Handle<'a>>,
    /// The names that unpublished files have in the trash, by their handles.
    staged: HashMap<u64, Name>,
    locks: Locks<'a>,
    search_time: Duration,
    retry: Retry<'a>,
}

/// A guest's kernel looks a path up once more if it could not open the file that it had found. If
/// another client replaces that file again and again, the second attempt could fail too. So the
/// file that the second lookup finds is kept for the open that follows.
#[derive(Debug, Default)]
enum Retry<'a> {
    #[default]
    None,
    Expected(Vec<u8>),
    Found(Handle<'a>),
}

impl<'a> Session<'a> {
    pub fn new(volume: &'a Volume, is_writable: bool, recalls: Option<OwnedFd>) -> Self {
        Self {
            volume,
            is_writable,
            lease: recalls.map(|socket| volume.leases.add(socket, !volume.is_shared)),
            handles: HashMap::new(),
            staged: HashMap::new(),
            locks: Locks::new(volume, is_writable),
            search_time: SEARCH_TIME,
            retry: Retry::None,
        }
    }

    /// Returns when the connection has closed, or has sent something that is no request.
    pub fn serve(&mut self, mut stream: &UnixStream) -> io::Result<()> {
        let mut requests = BufReader::with_capacity(32 << 10, stream);
        loop {
            if let Some(reply) = self.reply(read_frame(&mut requests)?) {
                stream.write_all(&encode(&reply))?;
            }
        }
    }

    pub fn reply(&mut self, request: Request) -> Option<Reply> {
        if let Request::Close(handle) = request {
            self.close(handle);
            return None;
        }
        let (lease, mut folders) = (self.lease.as_ref().and_then(|it| it.renew()), Vec::new());
        let answer = match request {
            _ if !request.writes() => self.read(request),
            _ if !self.is_writable => Err(Errno::ROFS),
            _ => {
                let answer = self.change(request, &mut folders);
                self.volume.leases.recall_all_but(self.lease.as_ref());
                answer
            }
        };
        Some(Reply { answer: answer.map_err(Errno::raw_os_error), folders, lease })
    }

    fn read(&mut self, request: Request) -> Result<Answer> {
        let tree = &self.volume.tree;
        Ok(match request {
            Request::Stat(file) => Answer::Attr(self.find(&file)?.attr),
            Request::Lookup(entry) => Answer::Attr(self.look_up(&entry)?),
            Request::List { folder, offset } => {
                let (entries, is_last) = tree.list(&self.find(&folder)?, offset)?;
                Answer::Listing { entries, is_last }
            }
            Request::ReadLink(file) => Answer::Data(tree.read_link(&self.find(&file)?)?.into()),
            Request::Find(id) => Answer::Data(self.search(id)?.into()),
            Request::Space if tree.is_volume() => {
                let (used, free_bytes) = self.volume.space.used_and_free();
                Answer::Space { total_bytes: used.saturating_add(free_bytes), free_bytes }
            }
            Request::Space => {
                let disk = fstatvfs(tree.at(b"", None)?.fd)?;
                let [total_bytes, free_bytes] =
                    [disk.f_blocks, disk.f_bavail].map(|it| it.saturating_mul(disk.f_frsize));
                Answer::Space { total_bytes, free_bytes }
            }
            Request::Open { writes: true, .. } if !self.is_writable => return Err(Errno::ROFS),
            Request::Open { file, handle, writes } => {
                self.check_handle(handle)?;
                let _naming = self.volume.naming.read();
                let found = self.find_to_open(file)?;
                let open = self.volume.handle(tree.open(&found, writes)?, found.attr.id)?;
                self.handles.insert(handle, open);
                Answer::Attr(found.attr)
            }
            Request::Read { handle, offset, size } if size <= MAX_DATA_BYTES => {
                Answer::Data(read(&self.handle(handle)?.fd, offset, size as usize)?.into())
            }
            Request::Sync(File::Handle(handle)) => {
                fsync(&self.handle(handle)?.fd).map(|()| Answer::Done)?
            }
            Request::Sync(file) => {
                fsync(tree.open(&self.find(&file)?, false)?).map(|()| Answer::Done)?
            }
            Request::Lock { handle, owner, lock, reclaims } => {
                let found = self.find(&File::Handle(handle))?;
                Answer::Locked(self.locks.set(&found, owner, lock, reclaims)?)
            }
            Request::TestLock { handle, owner, lock } => {
                let found = self.find(&File::Handle(handle))?;
                Answer::Conflict(self.locks.test(&found, owner, lock)?)
            }
            Request::Unlock { file, owner } => {
                self.locks.release(file, owner);
                Answer::Done
            }
            _ => return Err(Errno::INVAL),
        })
    }

    fn change(&mut self, request: Request, changed: &mut Vec<Attr>) -> Result<Answer> {
        let (writer, mut places, mut thrown_away) = (self.volume.writer(), Vec::new(), None);
        for entry in request.entries() {
            places.push(self.place(entry)?);
        }
        let answer = match (request, &places[..]) {
            (Request::RemoveTree(_), [place]) => {
                thrown_away = writer.throw_away(&place.folder.fd, &place.name)?;
                Ok(Answer::Done)
            }
            (request, places) => self.write(&writer, request, places),
        };
        places.dedup_by_key(|place| place.folder.attr.id);
        changed.extend(places.iter().flat_map(|place| writer.count_growth(&place.folder)));
        drop(writer);
        if let Some(folder) = thrown_away {
            self.volume.delete_from_trash(vec![folder])?;
        }
        answer
    }

    /// `places` are those that the request's entries name.
    fn write(&mut self, writer: &Writer, request: Request, places: &[Place]) -> Result<Answer> {
        let attr = match (request, places) {
            (Request::Change(file, changes), []) => {
                writer.change(&self.find(&file)?, matches!(file, File::Handle(_)), changes)?
            }
            (Request::Write { handle, offset, data }, []) => {
                writer.write(&self.find(&File::Handle(handle))?, offset, &data)?
            }
            (Request::Make { ownership, target, handle, .. }, [place]) => {
                handle.map(|handle| self.check_handle(handle)).transpose()?;
                let Found { fd, attr } = writer.make(place, ownership, &target)?;
                if let Some(handle) = handle.filter(|_| attr.is(Ownership::REGULAR)) {
                    self.handles.insert(handle, self.volume.handle(fd, attr.id)?);
                }
                attr
            }
            (Request::Stage { ownership, handle }, []) => {
                self.check_handle(handle)?;
                let (name, Found { fd, attr }) = writer.stage(ownership)?;
                self.staged.insert(handle, name);
                self.handles.insert(handle, self.volume.handle(fd, attr.id)?);
                attr
            }
            (Request::Publish { handle, replaces, .. }, [place]) => {
                writer.publish(self.staged.get(&handle).ok_or(Errno::BADF)?, place, replaces)?;
                self.staged.remove(&handle);
                self.find(&File::Handle(handle))?.attr
            }
            (Request::Link { file, .. }, [place]) => writer.link(&self.find(&file)?, place)?,
            (Request::Remove { is_folder, .. }, [place]) => {
                writer.remove(&place.folder.fd, &place.name, is_folder)?;
                return Ok(Answer::Done);
            }
            (Request::Rename { mode, .. }, [from, to]) => {
                return writer.rename(from, to, mode).map(|()| Answer::Done);
            }
            _ => return Err(Errno::INVAL),
        };
        Ok(Answer::Attr(attr))
    }

    fn find(&self, file: &File) -> Result<Found> {
        match file {
            File::Path { path, id } => self.volume.tree.at(path, *id),
            File::Handle(handle) => self.volume.tree.describe(dup(&self.handle(*handle)?.fd)?),
        }
    }

    fn place(&self, entry: &Entry) -> Result<Place> {
        Ok(Place { name: Name::new(&entry.name)?, folder: self.find(&entry.folder)? })
    }

    fn look_up(&mut self, entry: &Entry) -> Result<Attr> {
        let Place { folder, name } = self.place(entry)?;
        let _naming = self.volume.naming.read();
        let found = self.volume.tree.child(folder.fd, &name)?;
        if matches!(&self.retry, Retry::Expected(expected) if *expected == *entry.name) {
            self.retry = Retry::Found(self.volume.handle(found.fd, found.attr.id)?);
        }
        Ok(found.attr)
    }

    fn find_to_open(&mut self, file: File) -> Result<Found> {
        match (self.find(&file), file, std::mem::take(&mut self.retry)) {
            (Err(Errno::STALE), File::Path { id, .. }, Retry::Found(kept))
                if id == Some(kept.id) =>
            {
                self.volume.tree.describe(dup(&kept.fd)?)
            }
            (Err(Errno::STALE), File::Path { path, .. }, _) => {
                let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
                self.retry = Retry::Expected(name.into());
                Err(Errno::STALE)
            }
            (found, ..) => found,
        }
    }

    fn search(&mut self, id: FileId) -> Result<Vec<u8>> {
        let (began, allowed) = (Instant::now(), self.search_time);
        let found = self.volume.tree.walk(|path, attr| match attr.id == id {
            _ if began.elapsed() >= allowed => Err(Errno::STALE),
            is_found => Ok(is_found.then(|| path.to_vec())),
        });
        self.search_time = allowed.saturating_sub(began.elapsed());
        found?.ok_or(Errno::STALE)
    }

    fn handle(&self, handle: u64) -> Result<&Handle<'a>> {
        self.handles.get(&handle).ok_or(Errno::BADF)
    }

    fn check_handle(&self, new: u64) -> Result<()> {
        match self.handles.len() {
            _ if self.handles.contains_key(&new) || self.staged.contains_key(&new) => {
                Err(Errno::BADF)
            }
            MAX_HANDLES.. => Err(Errno::NFILE),
            _ => Ok(()),
        }
    }

    fn close(&mut self, handle: u64) {
        if let Some(name) = self.staged.remove(&handle) {
            self.volume.writer().discard(name);
        }
        self.handles.remove(&handle);
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.staged.drain().for_each(|(_, name)| self.volume.writer().discard(name));
    }
}
