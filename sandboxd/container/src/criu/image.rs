//! The CRIU image files that we modify. Each has 8 bytes of magic, followed by length-prefixed
//! protobuf messages. The field numbers come from CRIU's `images/*.proto`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use prost::Message;

pub struct Image {
    magic: [u8; 8],
    pub entries: Vec<Vec<u8>>,
}

impl Image {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = fs::read(path).with_context(|| format!("reading {}", path.display()))?;
        Self::parse(&bytes).with_context(|| format!("{} is cut short", path.display()))
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let (magic, mut rest) = bytes.split_first_chunk()?;
        let mut entries = Vec::new();
        while !rest.is_empty() {
            let (length, after) = rest.split_first_chunk()?;
            let entry;
            (entry, rest) = after.split_at_checked(u32::from_le_bytes(*length) as usize)?;
            entries.push(entry.to_vec());
        }
        Some(Self { magic: *magic, entries })
    }

    pub fn decode<T: Message + Default>(&self) -> Result<Vec<T>> {
        self.entries.iter().map(|entry| Ok(T::decode(&entry[..])?)).collect()
    }

    pub fn push(&mut self, message: &impl Message) {
        self.entries.push(message.encode_to_vec());
    }

    fn bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = self.magic.to_vec();
        for entry in &self.entries {
            bytes.extend(u32::try_from(entry.len())?.to_le_bytes());
            bytes.extend(entry);
        }
        Ok(bytes)
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        fs::write(path, self.bytes()?).with_context(|| format!("writing {}", path.display()))
    }
}

/// The images whose names start with `prefix`.
pub fn named(folder: &Path, prefix: &str) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder)?.collect::<Result<Vec<_>, _>>()?;
    let matching = entries.iter().filter(|it| it.file_name().to_string_lossy().starts_with(prefix));
    Ok(matching.map(fs::DirEntry::path).collect())
}

#[derive(Clone, Message)]
pub struct IdRange {
    #[prost(uint32, required, tag = "1")]
    pub first: u32,
    #[prost(uint32, required, tag = "2")]
    pub on_host: u32,
    #[prost(uint32, required, tag = "3")]
    pub count: u32,
}

#[derive(Message)]
pub struct Users {
    #[prost(message, repeated, tag = "1")]
    pub users: Vec<IdRange>,
    #[prost(message, repeated, tag = "2")]
    pub groups: Vec<IdRange>,
}

#[derive(Message)]
pub struct MountPoint {
    #[prost(uint32, tag = "2")]
    pub id: u32,
    #[prost(bytes, tag = "7")]
    pub path: Vec<u8>,
}

#[derive(Message)]
pub struct OpenFile {
    #[prost(int32, required, tag = "1")]
    pub kind: i32,
    #[prost(uint32, required, tag = "2")]
    pub id: u32,
    #[prost(message, optional, tag = "3")]
    pub regular: Option<Regular>,
}

#[derive(Message)]
pub struct Regular {
    #[prost(uint32, required, tag = "1")]
    pub id: u32,
    #[prost(uint32, required, tag = "2")]
    pub flags: u32,
    #[prost(uint64, required, tag = "3")]
    pub position: u64,
    #[prost(message, required, tag = "5")]
    pub owner: SignalOwner,
    #[prost(bytes, required, tag = "6")]
    pub path: Vec<u8>,
    #[prost(sint32, optional, tag = "7")]
    pub mount: Option<i32>,
}

#[derive(Message)]
pub struct SignalOwner {
    #[prost(uint32, required, tag = "1")]
    uid: u32,
    #[prost(uint32, required, tag = "2")]
    euid: u32,
    #[prost(uint32, required, tag = "3")]
    signal: u32,
    #[prost(uint32, required, tag = "4")]
    pid_type: u32,
    #[prost(uint32, required, tag = "5")]
    pid: u32,
}

/// A process's address space. We write it back, so it must declare every field.
#[derive(Message)]
pub struct AddressSpace {
    #[prost(uint64, required, tag = "1")]
    start_code: u64,
    #[prost(uint64, required, tag = "2")]
    end_code: u64,
    #[prost(uint64, required, tag = "3")]
    start_data: u64,
    #[prost(uint64, required, tag = "4")]
    end_data: u64,
    #[prost(uint64, required, tag = "5")]
    start_stack: u64,
    #[prost(uint64, required, tag = "6")]
    start_brk: u64,
    #[prost(uint64, required, tag = "7")]
    brk: u64,
    #[prost(uint64, required, tag = "8")]
    arg_start: u64,
    #[prost(uint64, required, tag = "9")]
    arg_end: u64,
    #[prost(uint64, required, tag = "10")]
    env_start: u64,
    #[prost(uint64, required, tag = "11")]
    env_end: u64,
    #[prost(uint32, required, tag = "12")]
    pub program: u32,
    #[prost(uint64, repeated, packed = "false", tag = "13")]
    auxv: Vec<u64>,
    #[prost(message, repeated, tag = "14")]
    pub areas: Vec<Area>,
    #[prost(int32, optional, tag = "15")]
    dumpable: Option<i32>,
    #[prost(bytes, repeated, tag = "16")]
    aio_rings: Vec<Vec<u8>>,
    #[prost(bool, optional, tag = "17")]
    thp_disabled: Option<bool>,
}

#[derive(Message)]
pub struct Area {
    #[prost(uint64, required, tag = "1")]
    pub start: u64,
    #[prost(uint64, required, tag = "2")]
    pub end: u64,
    #[prost(uint64, required, tag = "3")]
    pub offset: u64,
    #[prost(uint64, required, tag = "4")]
    pub file: u64,
    #[prost(int32, required, tag = "5")]
    pub protection: i32,
    #[prost(int32, required, tag = "6")]
    pub flags: i32,
    #[prost(uint32, required, tag = "7")]
    pub status: u32,
    #[prost(sint64, required, tag = "8")]
    fd: i64,
    #[prost(uint64, optional, tag = "9")]
    pub advice: Option<u64>,
    #[prost(uint32, optional, tag = "10")]
    pub file_flags: Option<u32>,
}

/// The first entry of a pagemap.
#[derive(Message)]
pub struct PagesHead {
    #[prost(uint32, required, tag = "1")]
    pub file: u32,
}

/// Each later entry of a pagemap: a run of consecutive pages.
#[derive(Clone, Message)]
pub struct Run {
    #[prost(uint64, required, tag = "1")]
    pub start: u64,
    #[prost(uint32, required, tag = "2")]
    pub old_count: u32,
    #[prost(uint32, optional, tag = "4")]
    pub flags: Option<u32>,
    #[prost(uint64, optional, tag = "5")]
    pub count: Option<u64>,
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn an_image_comes_back_whole_or_not_at_all(
            magic: [u8; 8],
            entries in prop::collection::vec(prop::collection::vec(any::<u8>(), 1..40), 1..8),
        ) {
            let bytes = Image { magic, entries: entries.clone() }.bytes().unwrap();
            prop_assert_eq!(Image::parse(&bytes).unwrap().entries, entries);
            prop_assert!(Image::parse(&bytes[..bytes.len() - 1]).is_none());
        }
    }
}
