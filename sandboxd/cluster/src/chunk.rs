//! A file as a tree of digests, so that any part of it can be fetched from anywhere and checked.
//!
//! A file's id is the digest of its *index*, which has a digest for each *chunk* that is not all
//! zeros. That is the digest of the chunk's *table*, which has one for each *block*. What travels
//! is a *piece*: a table, and some of its blocks.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use blake3::Hash;
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;
pub const BLOCK_BYTES: usize = 16 << 10;
pub const BLOCK: u64 = BLOCK_BYTES as u64;
pub const CHUNK: u64 = BLOCK * Blocks::BITS as u64;
pub const TABLE_BYTES: usize = Blocks::BITS as usize * blake3::OUT_LEN;
pub const MAX_PIECE_BYTES: usize =
    TABLE_BYTES + size_of::<Blocks>() + Blocks::BITS as usize * BLOCK_BYTES;
/// Marks a block of zeros in a table. Such a block is never sent.
const ZEROS: [u8; blake3::OUT_LEN] = [0; blake3::OUT_LEN];

/// A bit for each block of a chunk.
pub type Blocks = u64;
pub type Table = [u8; TABLE_BYTES];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Index {
    format: u32,
    /// Equal files of different owners get different ids, and so share nothing.
    scope: String,
    pub bytes: u64,
    /// Each chunk's digest in hex, by the chunk's number.
    chunks: BTreeMap<u64, String>,
}

impl Index {
    /// Reads the whole file, and writes each chunk's table to its place in `tables`.
    pub fn of(file: &File, scope: &str, tables: &File) -> Result<Self> {
        let data = pmem_base::sparse::data(file)?;
        let numbers: BTreeSet<_> =
            data.iter().flat_map(|it| it.start / CHUNK..it.end.div_ceil(CHUNK)).collect();
        let numbers = Vec::from_iter(numbers);
        let digest_all = |numbers: &[u64]| {
            let (mut chunks, mut buffer) = (Vec::new(), vec![0; MAX_PIECE_BYTES]);
            let buffer = &mut buffer[..Blocks::BITS as usize * BLOCK_BYTES];
            for &number in numbers {
                read_padded(file, buffer, number * CHUNK)?;
                let table = buffer.chunks(BLOCK_BYTES).map(digest).collect::<Vec<_>>();
                if table.iter().any(|block| *block != ZEROS) {
                    tables.write_all_at(table.as_flattened(), number * TABLE_BYTES as u64)?;
                    chunks.push((number, blake3::hash(table.as_flattened()).to_string()));
                }
            }
            io::Result::Ok(chunks)
        };
        // A fork to another node waits for this.
        let threads = std::thread::available_parallelism()?.get().min(8);
        let parts = std::thread::scope(|threads_here| {
            let parts = numbers.chunks(numbers.len().div_ceil(threads).max(16));
            let parts: Vec<_> =
                parts.map(|part| threads_here.spawn(move || digest_all(part))).collect();
            parts
                .into_iter()
                .map(|part| part.join().expect("it doesn't panic"))
                .collect::<io::Result<Vec<_>>>()
        })?;
        let chunks = parts.into_iter().flatten().collect();
        Ok(Self { format: FORMAT, scope: scope.into(), bytes: file.metadata()?.len(), chunks })
    }

    /// The file's size without the chunks that are all zeros.
    pub fn data_bytes(&self) -> u64 {
        self.bytes.min(self.chunks.len() as u64 * CHUNK)
    }

    pub fn encode(&self) -> String {
        serde_json::to_string(self).expect("it is plain data")
    }

    pub fn id_of(text: &str) -> String {
        blake3::hash(text.as_bytes()).to_string()
    }

    pub fn decode(id: &str, text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        ensure!(Self::id_of(text) == id, "the index of the file {id} fails its checksum");
        let Versioned { format } = serde_json::from_str(text)?;
        ensure!(
            format == FORMAT,
            "the file {id} has format {format}, and this sandboxd reads format {FORMAT}; upgrade \
             sandboxd"
        );
        Ok(serde_json::from_str(text)?)
    }

    /// The numbers and digests of the chunks that hold data.
    pub fn chunks(&self) -> impl Iterator<Item = (u64, Hash)> {
        self.chunks.iter().filter_map(|(&number, hex)| Some((number, hex.parse().ok()?)))
    }
}

/// The blocks of each chunk that these bytes touch.
pub fn blocks_of(bytes: Range<u64>) -> impl Iterator<Item = (u64, Blocks)> {
    let blocks =
        if bytes.is_empty() { 0..0 } else { bytes.start / BLOCK..bytes.end.div_ceil(BLOCK) };
    let each = u64::from(Blocks::BITS);
    (blocks.start / each..blocks.end.div_ceil(each)).map(move |chunk| {
        let touched = (0..each).filter(|block| blocks.contains(&(chunk * each + block)));
        (chunk, touched.fold(0, |all, block| all | 1 << block))
    })
}

/// Makes a piece with those of the `wanted` blocks that hold data.
pub fn cut(file: &File, number: u64, table: &Table, wanted: Blocks) -> io::Result<Vec<u8>> {
    cut_with(number, table, wanted, |offsets, room| {
        let mut blocks = offsets.iter().zip(room.chunks_mut(BLOCK_BYTES));
        blocks.try_for_each(|(&offset, room)| read_padded(file, room, offset))
    })
}

/// `read` gets the blocks' offsets in the file, and zeros to overwrite with those blocks.
pub fn cut_with<E>(
    number: u64,
    table: &Table,
    wanted: Blocks,
    read: impl FnOnce(&[u64], &mut [u8]) -> Result<(), E>,
) -> Result<Vec<u8>, E> {
    let blocks = wanted & with_data(table);
    let offsets = Vec::from_iter(each_of(blocks).map(|it| number * CHUNK + it as u64 * BLOCK));
    let mut piece = [table, &blocks.to_le_bytes()[..]].concat();
    let start = piece.len();
    piece.resize(start + offsets.len() * BLOCK_BYTES, 0);
    read(&offsets, &mut piece[start..]).map(|()| piece)
}

/// A piece that has been checked.
#[derive(Debug)]
pub struct Piece<'a> {
    pub table: &'a Table,
    blocks: Blocks,
    data: &'a [u8],
}

impl<'a> Piece<'a> {
    pub fn check(bytes: &'a [u8], chunk: &Hash, wanted: Blocks) -> Result<Self> {
        let (table, rest) = bytes.split_first_chunk().context("it is cut short")?;
        let (blocks, data) = rest.split_first_chunk().context("it is cut short")?;
        let piece = Self { table, blocks: Blocks::from_le_bytes(*blocks), data };
        ensure!(blake3::hash(table) == *chunk, "its table fails its checksum");
        ensure!(
            data.len() == piece.blocks.count_ones() as usize * BLOCK_BYTES
                && wanted & !piece.settled() == 0,
            "it lacks blocks"
        );
        for (block, data) in piece.blocks() {
            let expected = table.as_chunks::<{ blake3::OUT_LEN }>().0[block];
            ensure!(digest(data) == expected, "block {block} fails its checksum");
        }
        Ok(piece)
    }

    pub fn blocks(&self) -> impl Iterator<Item = (usize, &'a [u8])> {
        each_of(self.blocks).zip(self.data.chunks(BLOCK_BYTES))
    }

    /// The blocks that it has, and those that it shows to be zeros.
    pub fn settled(&self) -> Blocks {
        self.blocks | !with_data(self.table)
    }
}

fn digest(block: &[u8]) -> [u8; blake3::OUT_LEN] {
    if block == [0; BLOCK_BYTES] { ZEROS } else { blake3::hash(block).into() }
}

fn with_data(table: &Table) -> Blocks {
    let digests = table.as_chunks().0.iter().enumerate();
    digests.filter(|(_, digest)| **digest != ZEROS).fold(0, |all, (block, _)| all | 1 << block)
}

fn each_of(blocks: Blocks) -> impl Iterator<Item = usize> {
    (0..Blocks::BITS as usize).filter(move |block| blocks >> block & 1 == 1)
}

/// Fills the buffer, with zeros for what lies past the end of the file.
pub fn read_padded(file: &File, mut buffer: &mut [u8], mut offset: u64) -> io::Result<()> {
    while !buffer.is_empty()
        && let count @ 1.. = file.read_at(buffer, offset)?
    {
        (buffer, offset) = (&mut buffer[count..], offset + count as u64);
    }
    buffer.fill(0);
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// A file of these writes, with its first chunk that has data.
    fn sample(writes: &[(u64, u8)]) -> (File, u64, Hash, Table) {
        let (file, tables) = (tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap());
        writes.iter().for_each(|&(at, byte)| file.write_all_at(&[byte], at).unwrap());
        let (number, digest) = Index::of(&file, "", &tables).unwrap().chunks().next().unwrap();
        let mut table = [0; TABLE_BYTES];
        tables.read_exact_at(&mut table, number * TABLE_BYTES as u64).unwrap();
        (file, number, digest, table)
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), cases: 100, ..Default::default()
        })]

        #[test]
        fn a_piece_has_the_files_bytes_and_fails_its_check_after_any_change(
            writes in prop::collection::vec((0..3 * CHUNK, 1..=u8::MAX), 1..9),
            wanted: Blocks,
            place: prop::sample::Index,
        ) {
            let (file, number, digest, table) = sample(&writes);
            let mut bytes = cut(&file, number, &table, wanted).unwrap();
            for (block, data) in Piece::check(&bytes, &digest, wanted).unwrap().blocks() {
                let mut original = [0; BLOCK_BYTES];
                read_padded(&file, &mut original, number * CHUNK + block as u64 * BLOCK).unwrap();
                prop_assert!(data == original);
            }
            let place = place.index(bytes.len());
            prop_assert!(Piece::check(&bytes[..place], &digest, wanted).is_err());
            bytes[place] ^= 1;
            prop_assert!(Piece::check(&bytes, &digest, wanted).is_err());
        }

        #[test]
        fn the_blocks_of_a_range_are_those_that_it_touches(start in 0..3 * CHUNK, bytes in 0..CHUNK) {
            let blocks = blocks_of(start..start + bytes)
                .flat_map(|(chunk, blocks)| each_of(blocks).map(move |it| chunk * 64 + it as u64));
            let touched = (start..start + bytes).step_by(BLOCK_BYTES).chain((start..start + bytes).last());
            prop_assert_eq!(
                BTreeSet::from_iter(blocks),
                BTreeSet::from_iter(touched.map(|at| at / BLOCK))
            );
        }
    }

    #[test]
    fn format_1_stays_readable_and_a_later_one_is_refused_by_its_number() {
        let text = format!(r#"{{"format":1,"scope":"","bytes":9,"chunks":{{"0":"{:064}"}}}}"#, 1);
        assert_eq!(Index::decode(&Index::id_of(&text), &text).unwrap().chunks().count(), 1);
        let text = r#"{"format":2}"#;
        let error = Index::decode(&Index::id_of(text), text).unwrap_err();
        assert!(error.to_string().contains("format 2"), "{error}");
    }
}
