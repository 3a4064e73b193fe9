//! The file that holds a jail's pages. It bypasses the page cache, which would defeat its purpose.
//!
//! ```text
//! | header, one page | the pages | the index |
//! ```
//!
//! The header and the index are JSON, padded with spaces. The header is written last, so a file
//! that has one is complete. Nothing is synced, since the processes don't outlive the host either.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::{Freezer, PAGE, PAGE_BYTES};

const FORMAT: u32 = 1;
/// The pages are written and read this many bytes at a time.
const BLOCK_BYTES: usize = 1 << 20;
const MAX_THREADS: usize = 4;

#[derive(Debug, Serialize, Deserialize)]
struct Header {
    format: u32,
    page_bytes: u64,
    index_bytes: usize,
}

/// Consecutive pages of one process: the id of one of its threads, their address and their size.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Run(u32, u64, usize);

/// The runs in each block. All blocks but the last are full.
type Index = Vec<Vec<Run>>;

#[derive(Debug)]
pub struct SwapFile(File);

impl SwapFile {
    /// Opens the file, and creates it if there is none.
    pub fn open(path: &Path) -> io::Result<Self> {
        Self::open_with(path, libc::O_CREAT)
    }

    /// Creates a file with no name in `folder`, for processes that end with the daemon.
    pub fn unnamed(folder: &Path) -> io::Result<Self> {
        Self::open_with(folder, libc::O_TMPFILE)
    }

    fn open_with(path: &Path, flags: i32) -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).mode(0o600).custom_flags(flags | libc::O_DIRECT);
        options.open(path).map(Self)
    }

    /// The size of its pages, or `None` if it is empty or incomplete.
    pub fn page_bytes(&self) -> Result<Option<u64>> {
        Ok(self.header()?.map(|header| header.page_bytes))
    }

    /// Forgets the pages. Blocks while their space is freed.
    pub fn clear(&self) -> io::Result<()> {
        self.0.set_len(0)
    }

    fn header(&self) -> Result<Option<Header>> {
        let mut buffer = Aligned::new(PAGE_BYTES);
        let page = buffer.bytes();
        if self.0.read_at(page, 0)? == 0 || page[0] == 0 {
            return Ok(None);
        }
        let header: Header = serde_json::from_slice(page).context("reading its header")?;
        ensure!(header.format == FORMAT, "it has format {}, and not {FORMAT}", header.format);
        Ok(Some(header))
    }

    fn write_json(&self, value: &impl Serialize, offset: u64) -> Result<usize> {
        let text = serde_json::to_vec(value)?;
        let mut buffer = Aligned::new(text.len().next_multiple_of(PAGE_BYTES));
        let padded = buffer.bytes();
        padded.fill(b' ');
        padded[..text.len()].copy_from_slice(&text);
        self.0.write_all_at(padded, offset)?;
        Ok(padded.len())
    }
}

impl From<File> for SwapFile {
    fn from(file: File) -> Self {
        Self(file)
    }
}

impl AsRef<File> for SwapFile {
    fn as_ref(&self) -> &File {
        &self.0
    }
}

/// A buffer that begins at a page boundary, as direct I/O needs.
#[derive(Debug)]
struct Aligned(Vec<u8>);

impl Aligned {
    fn new(length: usize) -> Self {
        Self(vec![0; length + PAGE_BYTES])
    }

    fn bytes(&mut self) -> &mut [u8] {
        let (start, length) = (self.0.as_ptr().align_offset(PAGE_BYTES), self.0.len() - PAGE_BYTES);
        &mut self.0[start..start + length]
    }
}

#[derive(Debug)]
pub(crate) struct Writer<'a> {
    file: &'a SwapFile,
    index: Index,
    written: u64,
    block: Aligned,
    filled: usize,
    runs: Vec<Run>,
}

impl<'a> Writer<'a> {
    /// The file must be empty.
    pub fn new(file: &'a SwapFile) -> Self {
        let block = Aligned::new(BLOCK_BYTES);
        Self { file, index: Vec::new(), written: 0, block, filled: 0, runs: Vec::new() }
    }

    pub fn push(&mut self, thread: u32, address: u64, page: &[u8; PAGE_BYTES]) -> io::Result<()> {
        self.block.bytes()[self.filled..][..PAGE_BYTES].copy_from_slice(page);
        self.filled += PAGE_BYTES;
        match self.runs.last_mut() {
            Some(Run(id, start, bytes)) if *id == thread && *start + *bytes as u64 == address => {
                *bytes += PAGE_BYTES;
            }
            _ => self.runs.push(Run(thread, address, PAGE_BYTES)),
        }
        if self.filled == BLOCK_BYTES { self.flush() } else { Ok(()) }
    }

    /// Makes the file complete, and returns the size of its pages.
    pub fn finish(mut self) -> Result<u64> {
        self.flush()?;
        let index_bytes = self.file.write_json(&self.index, PAGE + self.written)?;
        self.file
            .write_json(&Header { format: FORMAT, page_bytes: self.written, index_bytes }, 0)?;
        Ok(self.written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.0.write_all_at(&self.block.bytes()[..self.filled], PAGE + self.written)?;
        self.written += std::mem::take(&mut self.filled) as u64;
        self.index.push(std::mem::take(&mut self.runs));
        Ok(())
    }
}

/// Gives the frozen processes their pages back, if the file is complete, and marks it as empty. It
/// blocks. After a failure they must not run, and it may be tried again.
pub fn swap_in(freezer: &Freezer, file: &SwapFile) -> Result<()> {
    let Some(header) = file.header()? else {
        return Ok(());
    };
    let mut text = Aligned::new(header.index_bytes);
    file.0.read_exact_at(text.bytes(), PAGE + header.page_bytes)?;
    let index: Index = serde_json::from_slice(text.bytes()).context("reading its index")?;
    let memories = open_memories(freezer, &index)?;

    let next = AtomicUsize::new(0);
    let copy_blocks = || -> Result<()> {
        let mut buffer = Aligned::new(BLOCK_BYTES);
        loop {
            let number = next.fetch_add(1, Ordering::Relaxed);
            let Some(runs) = index.get(number) else {
                return Ok(());
            };
            let mut block = &mut buffer.bytes()[..runs.iter().map(|run| run.2).sum()];
            file.0.read_exact_at(block, PAGE + (number * BLOCK_BYTES) as u64)?;
            for &Run(thread, address, bytes) in runs {
                let pages;
                (pages, block) = block.split_at_mut(bytes);
                match memories.get(&thread).map(|memory| memory.write_all_at(pages, address)) {
                    // The kernel takes no bytes for a process that has died.
                    Some(Err(error)) if error.kind() != io::ErrorKind::WriteZero => {
                        return Err(error).context("writing a process's memory");
                    }
                    _ => {}
                }
            }
        }
    };
    // One more than the cores, since each also waits for the disk.
    let threads = (std::thread::available_parallelism()?.get() + 1).min(MAX_THREADS);
    std::thread::scope(|scope| {
        let others: Vec<_> =
            (1..threads.min(index.len())).map(|_| scope.spawn(copy_blocks)).collect();
        copy_blocks()?;
        others.into_iter().try_for_each(|other| other.join().expect("copying doesn't panic"))
    })?;
    // Overwriting is quicker than freeing the space, which the caller can do after the thaw.
    Ok(file.0.write_all_at(Aligned::new(PAGE_BYTES).bytes(), 0)?)
}

/// Leaves out the processes that have been killed, whose ids others may have by now.
fn open_memories(freezer: &Freezer, index: &Index) -> Result<HashMap<u32, File>> {
    let mut opened = Vec::new();
    for thread in index.iter().flatten().map(|run| run.0).collect::<HashSet<_>>() {
        opened.push((thread, File::options().write(true).open(format!("/proc/{thread}/mem"))));
    }
    // No thread can join a frozen cgroup, so one that is in it now was in it before.
    let members: HashSet<_> = freezer.threads()?.into_iter().collect();
    opened.retain(|(thread, _)| members.contains(thread));
    opened.into_iter().map(|(thread, memory)| Ok((thread, memory?))).collect()
}
