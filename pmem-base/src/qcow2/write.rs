//! Writes a layer from front to back.
//!
//! Cluster 0 is the header, 1 the refcount table, 2 its first block and 3 the L1 table. Data
//! follows, each L2 table after the clusters that it maps, and last any further refcount blocks.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::{
    CLUSTER, CLUSTER_BITS, CLUSTER_BYTES, ENTRIES, L2_SPAN, MAGIC, MAX_DISK_BYTES, VERSION,
    ZERO_FLAG,
};

const REFCOUNT_TABLE: u64 = CLUSTER;
const FIRST_REFCOUNT_BLOCK: u64 = 2 * CLUSTER;
const L1_TABLE: u64 = 3 * CLUSTER;
/// What one block of 16-bit refcounts covers.
const REFCOUNT_SPAN: u64 = CLUSTER / 2 * CLUSTER;
/// In a table's entry: the cluster's refcount is 1.
const COPIED_FLAG: u64 = 1 << 63;
const MAX_BACKING_PATH_BYTES: usize = 1023;
/// The unit in which the host's file system allocates.
const BLOCK_BYTES: usize = 4096;
const HEADER_BYTES: u32 = 104;
const BACKING_FORMAT_EXTENSION: u32 = 0xE279_2ACA;
const BACKING_PATH_OFFSET: usize = 512;

/// The read-only disk under a layer.
#[derive(Clone, Copy, Debug)]
pub struct Backing<'a> {
    /// The path as the hypervisor will open it.
    pub path: &'a str,
    /// `raw` or `qcow2`. The format is always stated, because a hypervisor that had to guess would
    /// trust a qcow2 header that a guest wrote into a raw disk.
    pub format: &'a str,
    pub bytes: u64,
}

/// Turns the empty `file` into an overlay on `backing`: three small writes, whatever its size.
pub fn create_overlay(file: &File, backing: Backing) -> io::Result<()> {
    LayerWriter::new(file, backing)?.finish()
}

#[derive(Debug)]
pub struct LayerWriter<'a> {
    file: &'a File,
    end: u64,
    l1: Vec<u64>,
    /// The table that the next entry of `l1` will name.
    l2: Vec<u64>,
}

impl<'a> LayerWriter<'a> {
    pub fn new(file: &'a File, backing: Backing) -> io::Result<Self> {
        if backing.bytes > MAX_DISK_BYTES || backing.path.len() > MAX_BACKING_PATH_BYTES {
            let message = "a disk may have at most 4 TiB, and its path at most 1023 bytes";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        file.write_all_at(&header(backing), 0)?;
        Ok(Self { file, end: L1_TABLE + CLUSTER, l1: Vec::new(), l2: Vec::new() })
    }

    /// Adds a cluster. Indexes must ascend. A cluster of zeros takes no space.
    pub fn put(&mut self, index: u64, data: &[u8; CLUSTER_BYTES]) -> io::Result<()> {
        while (self.l1.len() as u64) < index / ENTRIES {
            self.end_table()?;
        }
        let entry = match data.iter().rposition(|&byte| byte != 0) {
            Some(last) => self.append(&data[..=last])? | COPIED_FLAG,
            None => ZERO_FLAG,
        };
        let slot = usize::try_from(index % ENTRIES).expect("a table is small");
        assert!(slot >= self.l2.len(), "clusters come in rising order");
        self.l2.resize(slot, 0);
        self.l2.push(entry);
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<()> {
        if !self.l2.is_empty() {
            self.end_table()?;
        }
        self.file.write_all_at(&table(&self.l1), L1_TABLE)?;
        let mut blocks = vec![FIRST_REFCOUNT_BLOCK];
        while blocks.len() as u64 * REFCOUNT_SPAN < self.end {
            blocks.push(self.append(&[])?);
        }
        self.file.write_all_at(&table(&blocks), REFCOUNT_TABLE)?;
        for (block, first) in blocks.into_iter().zip((0..).map(|number| number * REFCOUNT_SPAN)) {
            let count = (self.end - first).min(REFCOUNT_SPAN) / CLUSTER;
            let count = usize::try_from(count).expect("a block is small");
            self.file.write_all_at(&1_u16.to_be_bytes().repeat(count), block)?;
        }
        self.file.set_len(self.end)
    }

    fn end_table(&mut self) -> io::Result<()> {
        let l2 = std::mem::take(&mut self.l2);
        let entry = if l2.is_empty() { 0 } else { self.append(&table(&l2))? | COPIED_FLAG };
        self.l1.push(entry);
        Ok(())
    }

    /// Allocates one cluster and writes `bytes` at its start. The rest of it stays a hole, and so
    /// does each block of zeros: most clusters of a file system's tables have few others.
    fn append(&mut self, bytes: &[u8]) -> io::Result<u64> {
        let (offset, mut start) = (self.end, 0);
        let blocks: Vec<_> = bytes.chunks(BLOCK_BYTES).collect();
        let is_zeros = |block: &[u8]| block == &[0; BLOCK_BYTES][..block.len()];
        for run in blocks.chunk_by(|one, next| is_zeros(one) == is_zeros(next)) {
            let end = bytes.len().min(start + run.len() * BLOCK_BYTES);
            if !is_zeros(run[0]) {
                self.file.write_all_at(&bytes[start..end], offset + start as u64)?;
            }
            start = end;
        }
        self.end += CLUSTER;
        Ok(offset)
    }
}

fn table(entries: &[u64]) -> Vec<u8> {
    entries.iter().flat_map(|entry| entry.to_be_bytes()).collect()
}

fn header(backing: Backing) -> Vec<u8> {
    let small = |number: u64| u32::try_from(number).expect("sizes were checked").to_be_bytes();
    let mut header = [
        MAGIC,
        &VERSION.to_be_bytes(),
        &(BACKING_PATH_OFFSET as u64).to_be_bytes(),
        &small(backing.path.len() as u64),
        &CLUSTER_BITS.to_be_bytes(),
        &backing.bytes.to_be_bytes(),
        &[0; 4],                                 // not encrypted
        &small(backing.bytes.div_ceil(L2_SPAN)), // L1 entries
        &L1_TABLE.to_be_bytes(),
        &REFCOUNT_TABLE.to_be_bytes(),
        &1_u32.to_be_bytes(), // its clusters
        &[0; 12],             // no internal snapshots
        &[0; 24],             // no feature bits
        &4_u32.to_be_bytes(), // 16-bit refcounts
        &HEADER_BYTES.to_be_bytes(),
        &BACKING_FORMAT_EXTENSION.to_be_bytes(),
        &small(backing.format.len() as u64),
        backing.format.as_bytes(),
    ]
    .concat();
    // The zeros pad the extension and then end the list of extensions.
    header.resize(BACKING_PATH_OFFSET, 0);
    header.extend(backing.path.as_bytes());
    header
}
