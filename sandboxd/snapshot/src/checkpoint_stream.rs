//! Presents a container's checkpoint as if it were a guest's memory: the files are concatenated,
//! each starting on a page boundary. Packs can then store, deduplicate, verify and compress it like
//! a VM's memory.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::page::PAGE;
use crate::{Ram, SavedMemory, Shape};

/// Each file's name and length, in order. A snapshot stores this in place of a VM's device state.
type Index = Vec<(String, u64)>;

#[derive(Debug)]
pub struct CheckpointStream {
    folder: PathBuf,
    index: Index,
    /// The pages of each file.
    page_ranges: Vec<Range<u64>>,
}

fn page_ranges(index: &Index) -> Vec<Range<u64>> {
    let next = |end: &mut u64, (_, bytes): &(String, u64)| {
        let start = std::mem::replace(end, *end + bytes.div_ceil(PAGE));
        Some(start..*end)
    };
    index.iter().scan(0, next).collect()
}

impl CheckpointStream {
    pub fn of(folder: &Path, shape: Shape) -> Result<Self> {
        let describe = |entry: io::Result<fs::DirEntry>| {
            let entry = entry?;
            io::Result::Ok((entry.file_name().to_string_lossy().into(), entry.metadata()?.len()))
        };
        let index: Index = fs::read_dir(folder)?.map(describe).collect::<io::Result<_>>()?;
        let page_ranges = page_ranges(&index);
        ensure!(
            page_ranges.last().is_none_or(|last| last.end <= shape.pages()),
            "its processes and their deleted files take more than its {} MiB of memory",
            shape.memory_mib
        );
        Ok(Self { folder: folder.into(), index, page_ranges })
    }

    pub fn index(&self) -> Result<Vec<u8>> {
        Ok(serde_json::to_vec(&self.index)?)
    }

    /// Recreates the checkpoint's files, writing each to what `create` returns for its name. Blocks
    /// on disk I/O.
    pub fn unpack(memory: &SavedMemory, create: impl Fn(&str) -> Result<File>) -> Result<()> {
        let index: Index = serde_json::from_slice(&memory.devices)?;
        let open = |(name, bytes): &(String, u64)| {
            ensure!(!name.contains('/'), "'{name}' is no file's name");
            let file = create(name)?;
            file.set_len(*bytes)?;
            Ok(file)
        };
        let (files, page_ranges) =
            (index.iter().map(open).collect::<Result<Vec<_>>>()?, page_ranges(&index));
        memory.replay(|mut first, mut pages| {
            while !pages.is_empty() {
                let number = page_ranges.partition_point(|range| range.end <= first);
                let range = page_ranges.get(number).context("a page belongs to no file")?;
                let (offset, part) = ((first - range.start) * PAGE, (range.end - first) * PAGE);
                let (part, rest) = pages.split_at(pages.len().min(part.try_into()?));
                let wanted = part.len().min((index[number].1 - offset).try_into()?);
                files[number].write_all_at(&part[..wanted], offset)?;
                (first, pages) = (range.end, rest);
            }
            Ok(())
        })
    }
}

impl Ram for CheckpointStream {
    fn own_pages(&self) -> io::Result<Vec<Range<u64>>> {
        Ok(self.all_pages())
    }

    fn all_pages(&self) -> Vec<Range<u64>> {
        self.page_ranges.clone()
    }

    fn read(&self, first: u64, pages: &mut [u8]) -> io::Result<()> {
        let number = self.page_ranges.partition_point(|range| range.end <= first);
        let ((name, bytes), offset) =
            (&self.index[number], (first - self.page_ranges[number].start) * PAGE);
        let left = usize::try_from(bytes - offset).unwrap_or(usize::MAX);
        let (data, padding) = pages.split_at_mut(pages.len().min(left));
        padding.fill(0);
        File::open(self.folder.join(name))?.read_exact_at(data, offset)
    }
}
