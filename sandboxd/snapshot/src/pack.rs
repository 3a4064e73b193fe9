//! A pack is a file of the memory pages that one snapshot added to its team's store. It never
//! changes, except that a cold pack is compressed. `docs/formats.md` has the layout.

use std::fs::{File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rustix::fs::{OFlags, fcntl_setfl};
use tempfile::NamedTempFile;

use crate::page::{PAGE, PAGE_BYTES, Page, hashing_threads};

pub(crate) type Digest = [u8; blake3::OUT_LEN];
/// A file's inode, length and time of its last write.
pub(crate) type FileVersion = (u64, u64, SystemTime);

const PLAIN: [u8; 8] = *b"sbxpack1";
const COMPRESSED: [u8; 8] = *b"sbxzstd1";
const WRITE_BYTES: usize = 2 << 20;
/// A pack that is written through the page cache is synced in the background, in steps of at least
/// this many pages.
const SYNC_PAGES: usize = 8192;
const FOOTER_BYTES: u64 = 12;
/// Pages are compressed in frames of this many, so that one page can be read without decompressing
/// the whole pack.
const FRAME_PAGES: u32 = 64;
const KEPT_FRAMES: usize = 8;
const FRAME_BYTES: usize = FRAME_PAGES as usize * PAGE_BYTES;

/// A pack's `id` is the digest of its pages' digests, and also its file name.
#[derive(Debug)]
pub(crate) struct Pack {
    pub id: String,
    pub path: PathBuf,
    /// When it was last opened through this handle. Earlier uses are in its time of access.
    pub last_used: Mutex<Option<SystemTime>>,
    /// Keeps clones that start together from each reading all of it.
    pub verifying: Mutex<()>,
}

impl Pack {
    pub fn new(folder: &Path, id: &str) -> Arc<Self> {
        Arc::new(Self {
            id: id.to_owned(),
            path: folder.join(id),
            last_used: None.into(),
            verifying: ().into(),
        })
    }
}

pub(crate) fn digest(page: &Page) -> Digest {
    blake3::hash(page).into()
}

fn id_of(digests: &[Digest]) -> String {
    blake3::hash(digests.as_flattened()).to_string()
}

#[derive(Debug)]
pub(crate) struct PackWriter {
    file: NamedTempFile,
    /// Holds unwritten pages from offset `start` on, which is aligned as O_DIRECT requires.
    buffer: Vec<u8>,
    start: usize,
    pub read_soon: bool,
    syncing: Option<JoinHandle<io::Result<()>>>,
    pub digests: Vec<Digest>,
}

impl PackWriter {
    /// Unless the pack will be `read_soon`, it bypasses the page cache, where it would only waste
    /// memory.
    pub fn new(file: NamedTempFile, read_soon: bool) -> Self {
        let mut buffer = Vec::<u8>::with_capacity(WRITE_BYTES + PAGE_BYTES);
        if !read_soon {
            // If the file system refuses O_DIRECT, the writes just go through the cache.
            let _ = fcntl_setfl(&file, OFlags::DIRECT);
        }
        buffer.resize(buffer.as_ptr().align_offset(PAGE_BYTES), 0);
        let (start, digests) = (buffer.len(), Vec::new());
        Self { file, start, buffer, read_soon, syncing: None, digests }
    }

    /// Appends a page, and returns its index in the pack.
    pub fn push(&mut self, page: &Page, digest: Digest) -> Result<u32> {
        self.buffer.extend_from_slice(page);
        if self.buffer.len() - self.start == WRITE_BYTES {
            self.file.write_all(&self.buffer[self.start..])?;
            self.buffer.truncate(self.start);
        }
        self.digests.push(digest);
        if self.read_soon
            && self.digests.len().is_multiple_of(SYNC_PAGES)
            && self.syncing.as_ref().is_none_or(JoinHandle::is_finished)
        {
            self.wait_for_sync()?;
            // On a thread, so that a slow disk never holds up the stopped guest.
            let file = self.file.as_file().try_clone()?;
            self.syncing = Some(std::thread::Builder::new().spawn(move || file.sync_data())?);
        }
        Ok(u32::try_from(self.digests.len() - 1)?)
    }

    /// The kernel reports a failed write only once, so no result may be dropped.
    fn wait_for_sync(&mut self) -> io::Result<()> {
        self.syncing.take().map_or(Ok(()), |thread| thread.join().expect("it doesn't panic"))
    }

    pub fn id(&self) -> String {
        id_of(&self.digests)
    }

    /// Completes and syncs the file, which still has a temporary name.
    pub fn finish(mut self) -> Result<NamedTempFile> {
        self.file.write_all(&self.buffer[self.start..])?;
        fcntl_setfl(&self.file, OFlags::empty())?;
        self.wait_for_sync()?;
        end(BufWriter::new(self.file), &self.digests, PLAIN)
    }
}

fn end(
    mut file: BufWriter<NamedTempFile>,
    digests: &[Digest],
    magic: [u8; 8],
) -> Result<NamedTempFile> {
    file.write_all(digests.as_flattened())?;
    file.write_all(&u32::try_from(digests.len())?.to_le_bytes())?;
    file.write_all(&magic)?;
    let file = file.into_inner().map_err(|error| error.into_error())?;
    // Jailed VMMs may map the pack, so it must be world-readable.
    file.as_file().set_permissions(Permissions::from_mode(0o444))?;
    file.as_file().sync_all()?;
    Ok(file)
}

/// Identifies a pack's file. Its name can't, since a process can give any name to what it maps, and
/// a pack may have been replaced or deleted since.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MappedFile {
    device: u64,
    inode: u64,
    pub bytes: u64,
}

impl From<std::fs::Metadata> for MappedFile {
    fn from(file: std::fs::Metadata) -> Self {
        Self { device: file.dev(), inode: file.ino(), bytes: file.len() }
    }
}

#[derive(Debug)]
pub(crate) struct PackReader {
    file: File,
    pub pages: u32,
    digests_at: u64,
    /// Where each frame ends, if it is compressed.
    frames: Option<Vec<u64>>,
    /// The frames that were last read, by their numbers. Each thread of a scan needs its own.
    unpacked: Mutex<Vec<(u32, Vec<u8>)>>,
}

impl PackReader {
    pub fn open(pack: &Pack) -> Result<Self> {
        *pack.last_used.lock() = Some(SystemTime::now());
        Self::of(File::open(&pack.path)?)
    }

    /// Opens a pack's file without making it count as used.
    pub fn peek(path: &Path) -> Result<Self> {
        let unseen = File::options().read(true).custom_flags(libc::O_NOATIME).open(path);
        // Only a file's owner may do that.
        Self::of(unseen.or_else(|_| File::open(path))?)
    }

    fn of(file: File) -> Result<Self> {
        let footer_at =
            file.metadata()?.len().checked_sub(FOOTER_BYTES).context("it is cut short")?;
        let (mut count, mut magic) = ([0; 4], [0; 8]);
        file.read_exact_at(&mut count, footer_at)?;
        file.read_exact_at(&mut magic, footer_at + 4)?;
        ensure!(magic == PLAIN || magic == COMPRESSED, "it is cut short, or from a newer sandboxd");
        let pages = u32::from_le_bytes(count);
        let before = |offset: u64, count: u32, size: u64| {
            offset.checked_sub(u64::from(count) * size).context("it is cut short")
        };
        let digests_at = before(footer_at, pages, size_of::<Digest>() as u64)?;
        let mut frames = None;
        if magic == COMPRESSED {
            let count = pages.div_ceil(FRAME_PAGES);
            let table_at = before(digests_at, count, 8)?;
            let mut ends = vec![[0; 8]; count as usize];
            file.read_exact_at(ends.as_flattened_mut(), table_at)?;
            frames = Some(ends.into_iter().map(u64::from_le_bytes).collect());
        }
        Ok(Self { file, pages, digests_at, frames, unpacked: Mutex::default() })
    }

    pub fn into_file(self) -> File {
        self.file
    }

    pub fn is_compressed(&self) -> bool {
        self.frames.is_some()
    }

    pub fn digests(&self, pack: &Pack) -> Result<Vec<Digest>> {
        let mut digests = vec![Digest::default(); self.pages as usize];
        self.file.read_exact_at(digests.as_flattened_mut(), self.digests_at)?;
        ensure!(id_of(&digests) == pack.id, "its list of pages fails its checksum");
        Ok(digests)
    }

    /// Reads consecutive pages from index `first` on, without verifying them.
    pub fn read(&self, first: u32, pages: &mut [Page]) -> Result<()> {
        ensure!(u64::from(first) + pages.len() as u64 <= self.pages.into(), "it has too few pages");
        let Some(ends) = &self.frames else {
            return Ok(self
                .file
                .read_exact_at(pages.as_flattened_mut(), u64::from(first) * PAGE)?);
        };
        let mut unpacked = self.unpacked.lock();
        for (slot, page) in (first..).zip(pages) {
            let number = slot / FRAME_PAGES;
            let frame = match unpacked.iter().position(|(kept, _)| *kept == number) {
                Some(at) => unpacked.remove(at).1,
                None => {
                    let start = number.checked_sub(1).map_or(0, |before| ends[before as usize]);
                    let length = usize::try_from(ends[number as usize].wrapping_sub(start))?;
                    ensure!(
                        length <= zstd::zstd_safe::compress_bound(FRAME_BYTES),
                        "a frame is too long"
                    );
                    let mut packed = vec![0; length];
                    self.file.read_exact_at(&mut packed, start)?;
                    zstd::bulk::decompress(&packed, FRAME_BYTES)?
                }
            };
            let found = frame.as_chunks().0.get((slot % FRAME_PAGES) as usize);
            *page = *found.context("a frame is too short")?;
            unpacked.truncate(KEPT_FRAMES - 1);
            unpacked.insert(0, (number, frame));
        }
        Ok(())
    }

    /// The bytes are compared, so that no damage on disk passes into a new snapshot.
    pub fn has(&self, slot: u32, page: &Page) -> bool {
        let mut stored = [[0; PAGE_BYTES]];
        self.read(slot, &mut stored).is_ok() && stored[0] == *page
    }

    pub fn read_checked(&self, digests: &[Digest], first: u32, pages: &mut [Page]) -> Result<()> {
        self.read(first, pages)?;
        for (slot, page) in (first as usize..).zip(pages) {
            ensure!(digest(page) == digests[slot], "page {slot} fails its checksum");
        }
        Ok(())
    }

    /// Checks every page, on several cores.
    pub fn verify(&self, pack: &Pack) -> Result<()> {
        let digests = self.digests(pack)?;
        let threads = u32::try_from(hashing_threads()?)?;
        let share = self.pages.div_ceil(threads).max(FRAME_PAGES);
        let check = |start: u32| {
            let (reader, mut pages) = (Self::of(self.file.try_clone()?)?, Vec::new());
            let end = self.pages.min(start.saturating_add(share));
            (start..end).step_by(FRAME_PAGES as usize).try_for_each(|first| {
                pages.resize((end - first).min(FRAME_PAGES) as usize, [0; PAGE_BYTES]);
                reader.read_checked(&digests, first, &mut pages)
            })
        };
        std::thread::scope(|scope| {
            let starts = (0..self.pages).step_by(share as usize);
            let threads: Vec<_> = starts.map(|start| scope.spawn(move || check(start))).collect();
            threads.into_iter().try_for_each(|thread| thread.join().expect("it doesn't panic"))
        })
    }

    pub fn identity(&self) -> io::Result<MappedFile> {
        Ok(self.file.metadata()?.into())
    }

    pub fn version(&self) -> io::Result<FileVersion> {
        let file = self.file.metadata()?;
        Ok((file.ino(), file.len(), file.modified()?))
    }

    /// Writes a compressed copy to the empty `file`, and syncs it.
    pub fn compress(&self, pack: &Pack, file: NamedTempFile) -> Result<NamedTempFile> {
        let digests = self.digests(pack)?;
        let mut file = BufWriter::new(file);
        let mut compressor = zstd::bulk::Compressor::new(zstd::DEFAULT_COMPRESSION_LEVEL)?;
        let (mut frame, mut ends, mut length) = (Vec::new(), Vec::new(), 0);
        for first in (0..self.pages).step_by(FRAME_PAGES as usize) {
            frame.resize((self.pages - first).min(FRAME_PAGES) as usize, [0; PAGE_BYTES]);
            self.read(first, &mut frame)?;
            let packed = compressor.compress(frame.as_flattened())?;
            file.write_all(&packed)?;
            length += packed.len() as u64;
            ends.extend(length.to_le_bytes());
        }
        file.write_all(&ends)?;
        end(file, &digests, COMPRESSED)
    }
}
