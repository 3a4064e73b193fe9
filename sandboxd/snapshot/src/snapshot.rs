//! One snapshot: a template's build, plus the pages and the disk clusters that differ from it.
//!
//! A snapshot lists everything that it needs, including data that an ancestor stored. It can
//! therefore be read without its ancestors, and outlives them.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::pack_store::PackStore;
use crate::page_map::PageMap;
use crate::{Hypervisor, Refused, SavedMemory, Shape, disk};

const FORMAT: u32 = 1;
pub(crate) const MANIFEST: &str = "manifest.jsonl";
pub(crate) const PAGE_MAP: &str = "memory.map";
pub(crate) const DEVICES: &str = "devices";
pub(crate) const DISK: &str = "disk";

/// The first line of the manifest.
#[derive(Serialize, Deserialize)]
struct ManifestHeader {
    format: u32,
    /// The checksum of the second line.
    #[serde(default)]
    blake3: String,
}

/// The second line of the manifest. Every string but the ids is a BLAKE3 digest in hex.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Contents {
    pub build: String,
    pub parent: Option<String>,
    pub shape: Shape,
    /// Lowest layer first.
    pub disk: Vec<String>,
    pub memory: Option<MemoryContents>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct MemoryContents {
    pub hypervisor: Hypervisor,
    pub devices: String,
    pub map: String,
    pub packs: Vec<String>,
    /// Those of the packs that this guest or its ancestors have written.
    #[serde(default)]
    pub lineage: Vec<String>,
}

impl Contents {
    pub fn encode(&self) -> Result<String> {
        let body = serde_json::to_string(self)? + "\n";
        let header = serde_json::to_string(&ManifestHeader {
            format: FORMAT,
            blake3: checksum(body.as_bytes()),
        })?;
        Ok(format!("{header}\n{body}"))
    }

    pub fn read(folder: &std::path::Path) -> Result<Self> {
        let read = || -> Result<Self> {
            let text = fs::read_to_string(folder.join(MANIFEST))?;
            let (header, body) = text.split_once('\n').context("it is cut short")?;
            let ManifestHeader { format, blake3 } = serde_json::from_str(header)?;
            ensure!(
                format == FORMAT,
                "it has format {format}, and this sandboxd reads format {FORMAT}; upgrade sandboxd"
            );
            ensure!(checksum(body.as_bytes()) == blake3, "it fails its checksum");
            Ok(serde_json::from_str(body)?)
        };
        read().context(MANIFEST)
    }
}

pub(crate) fn checksum(bytes: &[u8]) -> String {
    blake3::hash(bytes).to_string()
}

/// A handle to a snapshot. Its files stay for as long as a handle exists or the database refers to
/// it.
#[derive(Debug)]
pub struct Snapshot {
    pub id: String,
    pub(crate) folder: PathBuf,
    /// Where its packs are.
    pub(crate) packs: Arc<PackStore>,
    pub(crate) disk: Mutex<LayerDigests>,
}

/// Cached digests of a snapshot's disk layers. They let the daemon read each layer in full only
/// once, however many snapshots share it.
#[derive(Clone, Debug, Default)]
pub(crate) struct LayerDigests {
    /// The digests of the lowest layers, from when each was written or last read.
    pub digests: Vec<String>,
    /// How many of those digests come from reading the layer back.
    pub read: usize,
}

impl Snapshot {
    pub(crate) fn new(id: String, folder: PathBuf, packs: Arc<PackStore>) -> Self {
        Self { id, folder, packs, disk: Mutex::default() }
    }

    pub(crate) fn pack_ids(&self) -> Result<Vec<String>> {
        Ok(Contents::read(&self.folder)?.memory.map(|memory| memory.packs).unwrap_or_default())
    }

    /// Opens the saved memory, or returns `None` for a snapshot of the disk alone. Blocks on disk
    /// I/O.
    pub fn memory(&self) -> Result<Option<SavedMemory>> {
        let open = || -> Result<_> {
            let Contents { memory: Some(memory), shape, .. } = Contents::read(&self.folder)? else {
                return Ok(None);
            };
            let read = |name, expected: &str| {
                let bytes = fs::read(self.folder.join(name)).context(name)?;
                ensure!(checksum(&bytes) == expected, "{name} fails its checksum");
                Ok(bytes)
            };
            let packs: Vec<_> = memory.packs.iter().map(|id| self.packs.get(id)).collect();
            let map = PageMap::decode(&read(PAGE_MAP, &memory.map)?, shape.pages(), packs.len());
            Ok(Some(SavedMemory {
                snapshot: self.id.clone(),
                devices: read(DEVICES, &memory.devices)?,
                hypervisor: memory.hypervisor,
                map: map.context(PAGE_MAP)?,
                packs,
                lineage: memory.lineage,
                store: self.packs.clone(),
            }))
        };
        open().context(Refused::Damaged(self.id.clone()))
    }

    /// The folder of the disk layers, which are named by [`disk::layer_name`].
    pub fn disk_folder(&self) -> PathBuf {
        self.folder.join(DISK)
    }

    /// The size of the layers that it shares with no other snapshot.
    pub fn own_disk_bytes(&self) -> std::io::Result<u64> {
        let size = |layer: std::fs::Metadata| if layer.nlink() == 1 { layer.len() } else { 0 };
        std::fs::read_dir(self.disk_folder())?.map(|layer| layer?.metadata().map(size)).sum()
    }

    /// What it would take on disk if it shared nothing. Blocks on disk I/O.
    pub fn unshared_bytes(&self) -> Result<u64> {
        let layers = fs::read_dir(self.disk_folder())?.map(|it| it?.metadata().map(|it| it.len()));
        Ok(layers.sum::<std::io::Result<u64>>()? + self.memory()?.map_or(0, |it| it.bytes()))
    }

    /// The size of each of its layers and packs, by a short name that is the same in each snapshot
    /// that shares the file. Blocks on disk I/O.
    pub fn file_sizes(&self) -> Result<BTreeMap<String, u64>> {
        let contents = Contents::read(&self.folder)?;
        let layers = contents.disk.into_iter().enumerate();
        let layers =
            layers.map(|(at, digest)| (self.disk_folder().join(disk::layer_name(at)), digest));
        let packs = contents.memory.into_iter().flat_map(|memory| memory.packs);
        let files = layers.chain(packs.map(|id| (self.packs.folder.join(&id), id)));
        files
            .map(|(path, id)| Ok((id.chars().take(12).collect(), path.metadata()?.len())))
            .collect()
    }

    /// Counts the layers without reading the manifest, so that a damaged snapshot can still be
    /// booted.
    pub fn disk_layers(&self) -> usize {
        disk::count(&self.disk_folder())
    }

    /// Verifies the disk layers against the manifest. Blocks while it reads those that have not
    /// been read before.
    pub fn check_disk(&self) -> Result<()> {
        let check = || -> Result<()> {
            let contents = Contents::read(&self.folder)?;
            let mut known = self.disk.lock();
            let read = known.read;
            known.digests.truncate(read);
            self.compute_digests(&mut known, contents.shape)?;
            for (layer, digest) in contents.disk.iter().enumerate() {
                let name = disk::layer_name(layer);
                let found = known
                    .digests
                    .get(layer)
                    .with_context(|| format!("{DISK}/{name} is missing"))?;
                ensure!(found == digest, "{DISK}/{name} fails its checksum");
            }
            known.read = known.digests.len();
            Ok(())
        };
        check().context(Refused::Damaged(self.id.clone()))
    }

    /// The digests of what the layers hold now, which is what a guest that runs on them has seen.
    pub(crate) fn layer_digests(&self, shape: Shape) -> Result<LayerDigests> {
        let mut known = self.disk.lock();
        self.compute_digests(&mut known, shape)?;
        Ok(known.clone())
    }

    fn compute_digests(&self, known: &mut LayerDigests, shape: Shape) -> Result<()> {
        for layer in known.digests.len()..self.disk_layers() {
            known.digests.push(disk::digest(&self.disk_folder(), layer, shape.disk_bytes())?);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Contents> {
        let folder = tempfile::tempdir()?;
        fs::write(folder.path().join(MANIFEST), text)?;
        Contents::read(folder.path())
    }

    #[test]
    fn format_1_stays_readable() {
        let body = r#"{"build":"b","parent":null,"shape":{"cpus":1,"memory_mib":512,"disk_mib":64},"disk":["d"],"memory":{"hypervisor":{"name":"qemu","version":"10","machine":"m","kvm":false,"cpu":[]},"devices":"e","map":"m","packs":["p"]}}"#;
        let contents =
            read(&format!("{{\"format\":1,\"blake3\":\"{}\"}}\n{body}", checksum(body.as_bytes())));
        assert_eq!(contents.unwrap().memory.unwrap().packs, ["p"]);
    }

    #[test]
    fn a_later_format_is_refused_by_its_number() {
        let error = read("{\"format\":2}\nanything").unwrap_err();
        assert!(format!("{error:#}").contains("format 2"), "{error:#}");
    }
}
