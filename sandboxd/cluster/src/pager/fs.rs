//! The tree as a read-only FUSE file system. Nothing in it ever changes, so the kernel may keep all
//! that it has read.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use fuser::{
    Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo,
    KernelConfig, LockOwner, OpenFlags, ReplyAttr, ReplyData, ReplyEmpty, ReplyEntry, ReplyLseek,
    ReplyOpen, Request,
};
use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::tree::{Content, Node, Tree};
use crate::chunk::BLOCK_BYTES;

const FOR_EVER: Duration = Duration::from_secs(1 << 30);
/// A guest whose page takes longer than this is lost.
const TIMEOUT: Duration = Duration::from_secs(60);
const READS_AT_ONCE: u16 = 64;

#[derive(Debug)]
pub struct Fs {
    pub tree: Arc<Mutex<Tree>>,
    pub tokio: Handle,
    /// The open files by inode, with how often each is open. A mapping keeps its file open.
    pub open: Mutex<HashMap<u64, (Arc<Node>, usize)>>,
}

fn attributes(inode: u64, node: Option<&Node>) -> FileAttr {
    let file = node.and_then(Node::lazy);
    let (kind, perm) =
        if file.is_some() { (FileType::RegularFile, 0o444) } else { (FileType::Directory, 0o555) };
    FileAttr {
        ino: INodeNo(inode),
        size: file.map_or(0, |file| file.bytes),
        blocks: file.map_or(0, |file| file.data_bytes().div_ceil(512)),
        atime: UNIX_EPOCH,
        mtime: UNIX_EPOCH,
        ctime: UNIX_EPOCH,
        crtime: UNIX_EPOCH,
        kind,
        perm,
        nlink: 1,
        uid: 0,
        gid: 0,
        rdev: 0,
        flags: 0,
        blksize: 4096,
    }
}

impl Fs {
    fn node(&self, inode: INodeNo) -> Option<Arc<Node>> {
        self.tree.lock().node(inode.0)
    }
}

impl Filesystem for Fs {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        // A guest's next page is seldom near its last. The kernel's own limits may be lower.
        let _ = config.set_max_readahead(u32::try_from(BLOCK_BYTES).expect("it is small"));
        let _ = config.set_max_background(READS_AT_ONCE);
        let _ = config.set_congestion_threshold(READS_AT_ONCE);
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let name = &*name.to_string_lossy();
        let (found, valid_for) = match self.node(parent).as_deref() {
            Some(Node { content: Content::Folder(children), .. }) => {
                (children.get(name).cloned(), FOR_EVER)
            }
            // Views come and go.
            _ if parent == INodeNo::ROOT => {
                (self.tree.lock().top.get(name).cloned(), Duration::ZERO)
            }
            _ => (None, Duration::ZERO),
        };
        match found {
            Some(node) => {
                reply.entry(&valid_for, &attributes(node.inode, Some(&node)), Generation(0))
            }
            None => reply.error(Errno::ENOENT),
        }
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.node(inode) {
            None if inode != INodeNo::ROOT => reply.error(Errno::ENOENT),
            node => reply.attr(&FOR_EVER, &attributes(inode.0, node.as_deref())),
        }
    }

    fn open(&self, _: &Request, inode: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        let Some(node) = self.node(inode) else {
            return reply.error(Errno::ENOENT);
        };
        self.open.lock().entry(inode.0).or_insert((node, 0)).1 += 1;
        reply.opened(FileHandle(0), FopenFlags::FOPEN_KEEP_CACHE | FopenFlags::FOPEN_NOFLUSH);
    }

    fn release(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let mut open = self.open.lock();
        match open.get_mut(&inode.0) {
            Some((_, count @ 2..)) => *count -= 1,
            _ => drop(open.remove(&inode.0)),
        }
        reply.ok();
    }

    fn read(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let Some(node) = self.node(inode) else {
            return reply.error(Errno::EIO);
        };
        let left = node.lazy().map_or(0, |file| file.bytes).saturating_sub(offset);
        let mut data = vec![0; size.min(left.try_into().unwrap_or(u32::MAX)) as usize];
        self.tokio.spawn(async move {
            match node.read(offset, &mut data, TIMEOUT).await {
                Ok(()) => reply.data(&data),
                Err(error) => {
                    tracing::error!("a read fails: {error:#}");
                    reply.error(Errno::EIO);
                }
            }
        });
    }

    /// Reports holes, so that nobody copies the gibibytes of an empty disk.
    fn lseek(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        at: i64,
        to: i32,
        reply: ReplyLseek,
    ) {
        let (node, at) = (self.node(inode), at.cast_unsigned());
        let Some(file) = node.as_deref().and_then(Node::lazy).filter(|file| at < file.bytes) else {
            return reply.error(Errno::ENXIO);
        };
        let data = match node.as_deref() {
            Some(Node { content: Content::Image(_), .. }) => Some(at..file.bytes),
            _ => file.data_from(at),
        };
        match (to, data) {
            (libc::SEEK_DATA, Some(data)) => reply.offset(data.start.cast_signed()),
            (libc::SEEK_DATA, None) => reply.error(Errno::ENXIO),
            (_, Some(data)) if data.start == at => reply.offset(data.end.cast_signed()),
            _ => reply.offset(at.cast_signed()),
        }
    }
}
