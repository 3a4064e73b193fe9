//! Reads the clusters that one file holds. A VMM may have written it, so nothing in it is trusted,
//! and the backing path in its header is never followed.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::{
    CLUSTER, CLUSTER_BITS, CLUSTER_BYTES, ENTRIES, L2_SPAN, MAGIC, MAX_DISK_BYTES, VERSION,
    ZERO_FLAG,
};

const OFFSET_MASK: u64 = 0x00ff_ffff_ffff_fe00;
const COMPRESSED_FLAG: u64 = 1 << 62;
/// The incompatible features that leave the tables' layout as it is.
const DIRTY_FEATURE: u64 = 1;
const CORRUPT_FEATURE: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cluster {
    Zeros,
    At(u64),
}

#[derive(Debug)]
pub struct Layer {
    file: File,
    clusters: Vec<(u64, Cluster)>,
}

impl Layer {
    /// Opens a raw disk as a layer. The layer has every cluster with data, and the clusters in
    /// `also` even if they are holes.
    pub fn of_raw(path: &Path, also: impl Iterator<Item = u64>) -> io::Result<Self> {
        let file = File::open(path)?;
        let indexes: BTreeSet<_> = clusters_with_data(&file)?.chain(also).collect();
        let entry_at = |index| (index, Cluster::At(index * CLUSTER_BYTES as u64));
        Ok(Self { file, clusters: indexes.into_iter().map(entry_at).collect() })
    }

    pub fn open(path: &Path, disk_bytes: u64) -> io::Result<Self> {
        Self::read_tables(File::open(path)?, disk_bytes, Err)
    }

    /// Opens an overlay whose VMM or host has died. Tables and clusters that never reached the file
    /// are skipped, which is safe because a flush by the guest would have written them. If the
    /// guest never flushed, even the header may be missing.
    pub fn salvage(path: &Path, disk_bytes: u64) -> io::Result<Self> {
        Self::read_tables(File::open(path)?, disk_bytes, |_| Ok(()))
    }

    /// If `on_fault` returns `Ok` for a defect, the defective part counts as unwritten.
    fn read_tables(
        file: File,
        disk_bytes: u64,
        on_fault: fn(io::Error) -> io::Result<()>,
    ) -> io::Result<Self> {
        let check = |holds: bool, fault: &str| match holds {
            true => Ok(true),
            false => on_fault(io::Error::new(io::ErrorKind::InvalidData, fault)).map(|()| false),
        };
        let (mut layer, mut header) = (Self { file, clusters: Vec::new() }, [0; CLUSTER_BYTES]);
        layer.read(Cluster::At(0), &mut header)?;
        let field = |at: usize, size: usize| {
            header[at..at + size].iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
        };
        // A layer from before the disk grew is smaller.
        let own_bytes = field(24, 8);
        let (tables, length) = (own_bytes.div_ceil(L2_SPAN), layer.file.metadata()?.len());
        let is_inside = |offset: u64| {
            check(offset.is_multiple_of(CLUSTER) && offset < length, "a table points outside it")
        };
        let is_ours = check(
            header.starts_with(MAGIC) && field(4, 4) == VERSION.into(),
            "it is not qcow2 version 3",
        )? && check(
            (1..=disk_bytes.min(MAX_DISK_BYTES)).contains(&own_bytes),
            "its size is not the disk's",
        )? && check(
            field(20, 4) == CLUSTER_BITS.into()
                && field(32, 4) == 0
                && field(72, 8) & !(DIRTY_FEATURE | CORRUPT_FEATURE) == 0,
            "it uses a feature that ours don't",
        )? && check(field(36, 4) >= tables, "its L1 table is too short")?
            && is_inside(field(40, 8))?;
        if !is_ours {
            return Ok(layer);
        }
        check(field(72, 8) & CORRUPT_FEATURE == 0, "it is marked as corrupt")?;

        let mut room = length.div_ceil(CLUSTER);
        for (table, entry) in (0..tables).zip(layer.table(field(40, 8))?) {
            if entry & OFFSET_MASK == 0 || !is_inside(entry & OFFSET_MASK)? {
                continue;
            }
            let indexes = table * ENTRIES..own_bytes.div_ceil(CLUSTER);
            for (index, entry) in indexes.zip(layer.table(entry & OFFSET_MASK)?) {
                let offset = entry & OFFSET_MASK;
                if !check(entry & COMPRESSED_FLAG == 0, "it has a compressed cluster")? {
                    continue;
                } else if entry & ZERO_FLAG != 0 {
                    layer.clusters.push((index, Cluster::Zeros));
                } else if offset != 0
                    && is_inside(offset)?
                    // Otherwise a small file could make us copy one cluster until the disk is full.
                    && check(room > 0, "its tables name more clusters than it holds")?
                {
                    room -= 1;
                    layer.clusters.push((index, Cluster::At(offset)));
                }
            }
        }
        Ok(layer)
    }

    /// The clusters that the layer has, each with its index on the disk, in ascending order.
    pub fn clusters(&self) -> &[(u64, Cluster)] {
        &self.clusters
    }

    pub fn find(&self, index: u64) -> Option<Cluster> {
        let found = self.clusters.binary_search_by_key(&index, |entry| entry.0);
        found.ok().map(|position| self.clusters[position].1)
    }

    pub fn read(&self, cluster: Cluster, buffer: &mut [u8; CLUSTER_BYTES]) -> io::Result<()> {
        let mut done = 0;
        // The file may end within its last cluster, whose rest is then zeros.
        while let Cluster::At(offset) = cluster
            && done < CLUSTER_BYTES
            && let count @ 1.. = self.file.read_at(&mut buffer[done..], offset + done as u64)?
        {
            done += count;
        }
        buffer[done..].fill(0);
        Ok(())
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    fn table(&self, offset: u64) -> io::Result<Vec<u64>> {
        let mut bytes = [0; CLUSTER_BYTES];
        self.read(Cluster::At(offset), &mut bytes)?;
        Ok(bytes.as_chunks().0.iter().map(|entry| u64::from_be_bytes(*entry)).collect())
    }
}

/// The indexes of the clusters of a raw disk that hold data. An index may appear twice.
pub fn clusters_with_data(raw: &File) -> io::Result<impl Iterator<Item = u64> + use<>> {
    let size = CLUSTER_BYTES as u64;
    let ranges = crate::sparse::data(raw)?.into_iter();
    Ok(ranges.flat_map(move |bytes| bytes.start / size..bytes.end.div_ceil(size)))
}
