//! The artifacts that other nodes may read just now. Their files are pinned in the page cache.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use sandboxd_rdma::{Device, Domain, Endpoint, Region, Responder};
use sandboxd_store::FileRecord;

use super::{FileKeys, GRANT_TIME, Grant};
use crate::chunk::{CHUNK, Index};
use crate::file_store::{FileStore, TABLES};

const MAX_READERS: usize = 256;

#[derive(Debug)]
pub struct Exports {
    device: Arc<Device>,
    max_bytes: u64,
    by_artifact: Mutex<HashMap<String, Export>>,
    /// One artifact is pinned at a time.
    pinning: Mutex<()>,
}

#[derive(Debug)]
struct Export {
    /// Each has the time at which its grant ends.
    readers: Vec<(Instant, Responder)>,
    _regions: Vec<Region>,
    domain: Arc<Domain>,
    keys: HashMap<String, FileKeys>,
    bytes: u64,
}

impl Exports {
    pub fn open(device: &str, max_bytes: u64) -> Result<Arc<Self>> {
        let (by_artifact, pinning) = Default::default();
        Ok(Arc::new(Self { device: Device::open(device)?, max_bytes, by_artifact, pinning }))
    }

    pub fn pinned_bytes(&self) -> u64 {
        self.by_artifact.lock().values().map(|export| export.bytes).sum()
    }

    /// This blocks the thread.
    pub fn grant(
        &self,
        artifact: &str,
        files: &[FileRecord],
        file_store: &FileStore,
        reader: &Endpoint,
    ) -> Result<Grant> {
        let known = || self.by_artifact.lock().get(artifact).map(|export| export.domain.clone());
        let alone = known().is_none().then(|| self.pinning.lock());
        let (domain, new) = match known() {
            Some(domain) => (domain, None),
            None if alone.is_none() => anyhow::bail!("{artifact} has just been revoked"),
            None => self.pin(files, file_store).map(|new| (new.domain.clone(), Some(new)))?,
        };
        let (responder, mut all) = (domain.accept(reader)?, self.by_artifact.lock());
        all.extend(new.map(|new| (artifact.to_owned(), new)));
        let export = all.get_mut(artifact).filter(|it| it.readers.len() < MAX_READERS);
        let Some(export) = export else { anyhow::bail!("it takes no more readers of {artifact}") };
        let grant = Grant { responder: responder.endpoint(), files: export.keys.clone() };
        export.readers.push((Instant::now() + GRANT_TIME, responder));
        Ok(grant)
    }

    fn pin(&self, files: &[FileRecord], file_store: &FileStore) -> Result<Export> {
        let bytes = files.iter().map(|file| file.bytes).sum();
        ensure!(self.pinned_bytes() + bytes <= self.max_bytes, "it would pass cluster.rdma_mib");
        let (domain, mut regions, mut keys) =
            (Domain::new(&self.device)?, Vec::new(), HashMap::new());
        for FileRecord { id, chunks, .. } in files {
            let open = |suffix| {
                let mut options = File::options();
                options.read(true).custom_flags(libc::O_NOFOLLOW).open(file_store.path(id, suffix))
            };
            let mut share = |file: &File, range| {
                regions.push(domain.share(file, range)?);
                anyhow::Ok(regions[regions.len() - 1].key())
            };
            let (runs, data, tables) =
                (runs_of(&Index::decode(id, chunks)?), open("")?, open(TABLES)?);
            if !runs.is_empty() {
                let tables = share(&tables, 0..tables.metadata()?.len())?;
                let data = runs.into_iter().map(|run| Ok((run.clone(), share(&data, run)?)));
                keys.insert(id.clone(), FileKeys { tables, data: data.collect::<Result<_>>()? });
            }
        }
        Ok(Export { readers: Vec::new(), _regions: regions, domain, keys, bytes })
    }

    pub fn revoke(&self, artifact: &str) {
        let export = self.by_artifact.lock().remove(artifact);
        release(export);
    }

    /// Ends the grants whose time has passed, and unpins what then has none.
    pub fn expire(&self) {
        let (now, mut all) = (Instant::now(), self.by_artifact.lock());
        all.values_mut().for_each(|export| export.readers.retain(|(until, _)| now < *until));
        all.extract_if(|_, export| export.readers.is_empty()).for_each(|it| release(Some(it.1)));
    }
}

/// Its connections end at once. Unpinning gibibytes takes a while, so another thread does that.
fn release(export: Option<Export>) {
    if let Some(mut export) = export {
        export.readers.clear();
        tokio::task::spawn_blocking(move || drop(export));
    }
}

/// Pinning a hole would give it memory.
fn runs_of(index: &Index) -> Vec<Range<u64>> {
    let mut runs: Vec<Range<u64>> = Vec::new();
    for (number, _) in index.chunks() {
        let (start, end) = (number * CHUNK, index.bytes.min((number + 1) * CHUNK));
        match runs.last_mut().filter(|last| last.end == start) {
            Some(last) => last.end = end,
            None => runs.push(start..end),
        }
    }
    runs
}
