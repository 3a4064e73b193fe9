//! A file that is fetched as it is read. No block is stored, or shown, before it has been checked.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use anyhow::{Result, bail};
use blake3::Hash;
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::{Mutex, RwLock};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, sleep_until};

use super::{Entry, Traffic};
use crate::chunk::{BLOCK, Blocks, CHUNK, Index, Piece, TABLE_BYTES, blocks_of, read_padded};
use crate::file_store::{FileStore, PART, TABLES};
use crate::source::{Source, Wanted};

const RETRY_DELAY: Duration = Duration::from_millis(300);
/// For all the files of a request. With more, each would outlast its source's timeout on a slow link.
const CHUNKS_AT_ONCE: usize = 16;

/// What the files of one request share. It fails only when no chunk of any has come for a while.
#[derive(Debug)]
pub struct Progress {
    turns: Semaphore,
    last_chunk_at: Mutex<Instant>,
    time_limit: Duration,
}

impl Progress {
    pub fn new(time_limit: Duration) -> Self {
        let (turns, last_chunk_at) = (Semaphore::new(CHUNKS_AT_ONCE), Instant::now().into());
        Self { turns, last_chunk_at, time_limit }
    }

    async fn stalled(&self) {
        let mut since = Instant::now();
        loop {
            sleep_until(since + self.time_limit).await;
            match *self.last_chunk_at.lock() {
                at if at > since => since = at,
                _ => return,
            }
        }
    }
}

#[derive(Debug)]
pub struct Lazy {
    id: String,
    pub bytes: u64,
    chunks: BTreeMap<u64, Chunk>,
    data: RwLock<File>,
    /// The file's checksums so far. None once the file is whole and in the file store.
    tables: tokio::sync::Mutex<Option<Arc<File>>>,
    file_store: FileStore,
    /// The file's folder in the bucket, and the sources to fetch it from.
    pub sources: RwLock<(String, Vec<Arc<dyn Source>>)>,
    /// The source that last worked.
    preferred: AtomicUsize,
    traffic: Arc<Mutex<Traffic>>,
}

#[derive(Debug)]
struct Chunk {
    digest: Hash,
    here: AtomicU64,
    /// Ensures that each block is fetched once, however many readers want it.
    turn: tokio::sync::Mutex<()>,
}

impl Lazy {
    pub fn open(
        entry: &Entry,
        file_store: &FileStore,
        traffic: Arc<Mutex<Traffic>>,
    ) -> Result<Self> {
        let (id, index) = (&entry.id, Index::decode(&entry.id, &entry.index)?);
        let create = |suffix: &str| {
            let path = file_store.path(id, &format!("{suffix}{PART}"));
            File::options().read(true).write(true).create(true).truncate(true).open(path)
        };
        let (data, tables, here) = match File::open(file_store.path(id, "")) {
            Ok(whole) => (whole, None, Blocks::MAX),
            Err(_) => {
                let data = create("")?;
                data.set_len(index.bytes)?;
                (data, Some(create(TABLES)?.into()), 0)
            }
        };
        let chunk = |digest| Chunk { digest, here: here.into(), turn: Default::default() };
        Ok(Self {
            id: id.clone(),
            bytes: index.bytes,
            chunks: index.chunks().map(|(number, digest)| (number, chunk(digest))).collect(),
            data: data.into(),
            tables: tables.into(),
            file_store: file_store.clone(),
            sources: RwLock::default(),
            preferred: 0.into(),
            traffic,
        })
    }

    /// Returns false if the file has been removed from the file store. It can then only be read.
    pub fn is_in_file_store(&self) -> bool {
        ["", PART].iter().any(|suffix| self.file_store.path(&self.id, suffix).exists())
    }

    pub fn data_bytes(&self) -> u64 {
        (self.chunks.len() as u64 * CHUNK).min(self.bytes)
    }

    /// The first run of chunks with data that ends after `offset`.
    pub fn data_from(&self, offset: u64) -> Option<Range<u64>> {
        let first = *self.chunks.range(offset / CHUNK..).next()?.0;
        let end = (first..).find(|number| !self.chunks.contains_key(number))?;
        Some(offset.max(first * CHUNK)..self.bytes.min(end * CHUNK))
    }

    pub async fn read(&self, offset: u64, to: &mut [u8], time_limit: Duration) -> Result<()> {
        for (number, blocks) in blocks_of(offset..offset + to.len() as u64) {
            self.get(number, blocks, sleep(time_limit)).await?;
        }
        Ok(read_padded(&self.data.read(), to, offset)?)
    }

    /// Fetches the rest of the file, syncs it, and puts it in the file store under its id.
    pub async fn fill(&self, progress: &Progress) -> Result<()> {
        let get = |number| async move {
            let _turn = progress.turns.acquire().await?;
            self.get(number, Blocks::MAX, progress.stalled()).await?;
            *progress.last_chunk_at.lock() = Instant::now();
            anyhow::Ok(())
        };
        let chunks = stream::iter(self.chunks.keys().copied()).map(Ok);
        chunks.try_for_each_concurrent(CHUNKS_AT_ONCE, get).await?;
        let mut unfinished = self.tables.lock().await;
        if let Some(tables) = unfinished.clone() {
            let data = self.data.read().try_clone()?;
            spawn_blocking(move || data.sync_all().and(tables.sync_all())).await??;
            for suffix in [TABLES, ""] {
                let part = self.file_store.path(&self.id, &format!("{suffix}{PART}"));
                fs::rename(part, self.file_store.path(&self.id, suffix))?;
            }
            // Nothing can be executed from a file that is open for writing.
            *self.data.write() = File::open(self.file_store.path(&self.id, ""))?;
            *unfinished = None;
        }
        Ok(())
    }

    /// Tries the sources in turn until `give_up` is ready.
    pub async fn get(&self, number: u64, blocks: Blocks, give_up: impl Future) -> Result<()> {
        let lacks = |chunk: &Chunk| blocks & !chunk.here.load(SeqCst);
        let Some(chunk) = self.chunks.get(&number).filter(|chunk| lacks(chunk) != 0) else {
            return Ok(());
        };
        let mut errors = BTreeMap::new();
        let keep_trying = async {
            let _turn = chunk.turn.lock().await;
            while lacks(chunk) != 0 {
                let ((folder, sources), first) =
                    (self.sources.read().clone(), self.preferred.load(SeqCst));
                for place in (0..sources.len()).map(|step| (first + step) % sources.len()) {
                    let (file, digest, source) = (&self.id, &chunk.digest, &sources[place]);
                    let wanted = Wanted {
                        file,
                        folder: &folder,
                        chunk: number,
                        digest,
                        blocks: lacks(chunk),
                    };
                    match self.fetch(&**source, wanted, chunk).await {
                        Ok(()) => return self.preferred.store(place, SeqCst),
                        Err(error) => drop(errors.insert(source.kind(), format!("{error:#}"))),
                    }
                }
                sleep(RETRY_DELAY).await;
            }
        };
        tokio::select! {
            biased;
            () = keep_trying => return Ok(()),
            _ = give_up => {}
        }
        let errors = errors.iter().map(|(kind, error)| format!("; {kind}: {error}"));
        bail!("chunk {number} of {} did not come{}", self.id, errors.collect::<String>())
    }

    async fn fetch(&self, source: &dyn Source, wanted: Wanted<'_>, chunk: &Chunk) -> Result<()> {
        let bytes = source.fetch(wanted).await?;
        *self.traffic.lock().fetched_bytes.entry(source.kind().into()).or_default() +=
            bytes.len() as u64;
        let piece = Piece::check(&bytes, wanted.digest, wanted.blocks).inspect_err(|error| {
            self.traffic.lock().bad_chunks += 1;
            let Wanted { file, chunk, .. } = wanted;
            tracing::warn!(file, chunk, source = source.kind(), "a chunk is bad: {error}");
        })?;
        let here = chunk.here.load(SeqCst);
        if here == 0
            && let Some(tables) = &*self.tables.lock().await
        {
            tables.write_all_at(piece.table, wanted.chunk * TABLE_BYTES as u64)?;
        }
        for (block, data) in piece.blocks() {
            let offset = wanted.chunk * CHUNK + block as u64 * BLOCK;
            if here >> block & 1 == 1 {
                self.traffic.lock().refetched_bytes += BLOCK;
                continue;
            }
            let left = usize::try_from(self.bytes.saturating_sub(offset))?;
            self.data.read().write_all_at(&data[..data.len().min(left)], offset)?;
        }
        chunk.here.fetch_or(piece.settled(), SeqCst);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_request_stalls_only_when_no_chunk_has_come_for_the_time_limit() {
        let (progress, began) = (Progress::new(Duration::from_secs(8)), Instant::now());
        let trickle = async {
            for _ in 0..3 {
                sleep(Duration::from_secs(7)).await;
                *progress.last_chunk_at.lock() = Instant::now();
            }
        };
        tokio::join!(trickle, progress.stalled());
        assert_eq!(began.elapsed().as_secs(), 3 * 7 + 8);
    }
}
