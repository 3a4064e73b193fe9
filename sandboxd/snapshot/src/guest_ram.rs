//! A stopped guest's memory, accessed through its VMM's process. Pages are identified by their
//! number in the template's memory file.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use sandboxd_sys::pagemap;

use crate::files;
use crate::mappings::Mapping;
use crate::pack::MappedFile;
use crate::page::{PAGE, union};

/// Pages of a guest that lie over consecutive pages of a pack, from `slot` on.
#[derive(Clone, Debug)]
pub struct PackMapping {
    pub pages: Range<u64>,
    pub pack: String,
    pub slot: u64,
    pub file: MappedFile,
}

/// What a snapshot needs of a guest's memory.
pub trait Ram: Sync {
    /// The pages that may differ from the file that is mapped there, in ascending order.
    fn own_pages(&self) -> io::Result<Vec<Range<u64>>>;
    fn all_pages(&self) -> Vec<Range<u64>>;
    /// Where packs are mapped in place of the memory file.
    fn pack_mappings(&self) -> &[PackMapping] {
        &[]
    }
    /// Reads pages that lie within one of the ranges that the other methods return.
    fn read(&self, first: u64, pages: &mut [u8]) -> io::Result<()>;
}

impl Ram for Box<dyn Ram + Send> {
    fn own_pages(&self) -> io::Result<Vec<Range<u64>>> {
        (**self).own_pages()
    }

    fn all_pages(&self) -> Vec<Range<u64>> {
        (**self).all_pages()
    }

    fn pack_mappings(&self) -> &[PackMapping] {
        (**self).pack_mappings()
    }

    fn read(&self, first: u64, pages: &mut [u8]) -> io::Result<()> {
        (**self).read(first, pages)
    }
}

#[derive(Debug)]
pub struct GuestRam {
    memory: File,
    pagemap: File,
    /// Each region's page numbers and start address. A large guest has two regions, around the hole
    /// below 4 GiB.
    regions: Vec<(Range<u64>, u64)>,
    packs: Vec<PackMapping>,
}

impl GuestRam {
    /// `folder` is the template's folder as the process sees it.
    pub fn of(pid: u32, folder: &str, bytes: u64) -> Result<Self> {
        let open = |name, write| {
            File::options().read(true).write(write).open(format!("/proc/{pid}/{name}"))
        };
        let (memory, pagemap) = (open("mem", true)?, open("pagemap", false)?);
        let maps = fs::read_to_string(format!("/proc/{pid}/maps"))?;
        let mappings: Vec<_> = maps.lines().filter_map(Mapping::parse).collect();
        let mut regions: Vec<_> = (mappings.iter())
            .filter(|mapping| mapping.file_in(folder) == Some(files::MEMORY))
            .map(|Mapping { addresses, offset, .. }| {
                let first = offset / PAGE;
                (first..first + (addresses.end - addresses.start) / PAGE, addresses.start)
            })
            .collect();
        regions.sort_by_key(|(pages, _)| pages.start);
        // Extents may lie between the pieces of a region.
        regions.dedup_by(|(pages, address), (before, base)| {
            let is_same = *address == *base + (pages.start - before.start) * PAGE;
            before.end = if is_same { pages.end } else { before.end };
            is_same
        });
        let end =
            regions.iter().try_fold(0, |end, (pages, _)| (pages.start == end).then_some(pages.end));
        ensure!(
            end == Some(bytes / PAGE),
            "the VMM does not map the guest's memory once and whole"
        );
        let (mut packs, mut known) = (Vec::new(), HashMap::new());
        for mapping in &mappings {
            let Range { start, end } = mapping.addresses;
            let pages = regions.iter().find_map(|(pages, base)| {
                let first = pages.start + start.checked_sub(*base)? / PAGE;
                Some(first..first + (end - start) / PAGE).filter(|it| it.end <= pages.end)
            });
            let (Some(pack), Some(pages)) = (mapping.pack(), pages) else { continue };
            let file = match known.get(&mapping.inode) {
                Some(&file) => file,
                None => fs::metadata(format!("/proc/{pid}/map_files/{start:x}-{end:x}"))?.into(),
            };
            known.insert(mapping.inode, file);
            packs.push(PackMapping { pages, pack: pack.into(), slot: mapping.offset / PAGE, file });
        }
        Ok(Self { memory, pagemap, regions, packs })
    }

    /// The most that a snapshot stores: what the guest has written and, if asked, what it maps from
    /// packs.
    pub fn unsaved_bytes(&self, with_packs: bool) -> io::Result<u64> {
        let packs = self.packs.iter().filter(|_| with_packs).map(|it| it.pages.clone());
        let pages = union(self.own_pages()?.into_iter().chain(packs));
        Ok(pages.iter().map(|pages| (pages.end - pages.start) * PAGE).sum())
    }

    /// Where the process has the byte at this offset of the memory file.
    pub fn address_of(&self, offset: u64) -> io::Result<u64> {
        Ok(self.locate(offset / PAGE)?.0 + offset % PAGE)
    }

    pub fn write(&self, mut first: u64, mut pages: &[u8]) -> Result<()> {
        while !pages.is_empty() {
            let (address, room) = self.locate(first)?;
            let (now, later) = pages.split_at(pages.len().min(usize::try_from(room)?));
            self.memory.write_all_at(now, address).context("writing the guest's memory")?;
            (first, pages) = (first + now.len() as u64 / PAGE, later);
        }
        Ok(())
    }

    /// A page's address, and how many bytes of its region follow.
    fn locate(&self, page: u64) -> io::Result<(u64, u64)> {
        let region = self.regions.iter().find(|(pages, _)| pages.contains(&page));
        let (pages, address) = region.ok_or(io::ErrorKind::InvalidInput)?;
        Ok((address + (page - pages.start) * PAGE, (pages.end - page) * PAGE))
    }
}

impl Ram for GuestRam {
    fn own_pages(&self) -> io::Result<Vec<Range<u64>>> {
        let mut own = Vec::new();
        for (pages, base) in &self.regions {
            let addresses = *base..base + (pages.end - pages.start) * PAGE;
            let found = pagemap::anonymous_ranges(&self.pagemap, addresses);
            let page = |address| pages.start + (address - base) / PAGE;
            own.extend(found?.into_iter().map(|range| page(range.start)..page(range.end)));
        }
        // A dying process also reports no pages. Only a failed read distinguishes it from an
        // unchanged guest.
        self.read(0, &mut [0]).map(|()| own)
    }

    fn all_pages(&self) -> Vec<Range<u64>> {
        self.regions.iter().map(|(pages, _)| pages.clone()).collect()
    }

    fn pack_mappings(&self) -> &[PackMapping] {
        &self.packs
    }

    fn read(&self, first: u64, pages: &mut [u8]) -> io::Result<()> {
        self.memory.read_exact_at(pages, self.locate(first)?.0)
    }
}

/// The addresses of the pages that are in memory.
pub(crate) fn present(
    pagemap: &File,
    addresses: Range<u64>,
) -> io::Result<impl Iterator<Item = u64>> {
    let present = pagemap::entries(pagemap, addresses)?.filter(|(_, entry)| entry.is_present());
    Ok(present.map(|(address, _)| address))
}

#[cfg(test)]
mod tests {
    use vm_memory::{Bytes, FileOffset, MmapRegion, VolatileMemory};

    use super::*;

    #[test]
    fn both_ways_find_the_written_pages_and_not_those_that_were_read() {
        let (folder, size) = (tempfile::tempdir().unwrap(), 4096 * 4096);
        let path = folder.path().join(files::MEMORY);
        fs::write(&path, vec![7; size]).unwrap();
        let file = FileOffset::new(File::open(path).unwrap(), 0);
        let mapped = MmapRegion::<()>::build(
            Some(file),
            size,
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_PRIVATE,
        )
        .unwrap();
        let ram =
            GuestRam::of(std::process::id(), folder.path().to_str().unwrap(), size as u64).unwrap();

        // More ranges than one scan returns.
        let written: Vec<_> = (0..1300).map(|run| run * 3..run * 3 + 2).collect();
        written.iter().for_each(|pages| ram.write(pages.start, &[1; 8192]).unwrap());
        let bytes = mapped.as_volatile_slice();
        assert_eq!([4096, 8192].map(|at| bytes.read_obj::<u8>(at).unwrap()), [1, 7]);
        assert_eq!(ram.own_pages().unwrap(), written);
        let addresses = ram.regions[0].1..ram.regions[0].1 + size as u64;
        assert_eq!(pagemap::list_anonymous(&ram.pagemap, addresses).unwrap().len(), written.len());
    }
}
