//! Passes parcels on: it describes this node's own, and gets others' through the pager.
//!
//! ```text
//!  made here --> added --> described --> stored in the bucket: durable
//!                              |                  |
//!  on another node:            '---> visited <----'  --- filled ---> whole
//! ```

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use parking_lot::Mutex;
use sandboxd_snapshot::{Layout, files};
use sandboxd_store::{FileRecord, Parcel, Store};
use tempfile::NamedTempFile;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use crate::bucket::Bucket;
use crate::chunk::Index;
use crate::pager::{Entry, MOUNT, Order, STASH};
use crate::stash::{INDEX, Stash, TABLES};
use crate::{Pager, Settings};

/// For a holder that is up to describe what it has just made.
const DESCRIBE_PATIENCE: Duration = Duration::from_secs(30);
/// For one chunk, while a caller may be waiting.
const PATIENCE: Duration = Duration::from_secs(8);
const MAX_SOURCES: usize = 3;

/// In an error's chain, this says why a parcel can't be had.
#[derive(Debug, thiserror::Error)]
pub enum Missing {
    #[error("{0} was on a node that has been removed, and had not reached the bucket")]
    Gone(String),
    #[error("{0} has not reached the bucket, and is only on the node {1}, which is down")]
    Stranded(String, String),
    #[error("{0} can't be fetched just now")]
    Unreachable(String),
}

/// Another node's parcel, whose files can be read here.
#[derive(Debug)]
pub struct Visit {
    pub parcel: Parcel,
    pub folder: PathBuf,
    files: Vec<Entry>,
}

#[derive(Debug)]
pub struct Depot {
    pub(crate) store: Store,
    pub(crate) bucket: Bucket,
    pub(crate) stash: Stash,
    pub(crate) shared: Option<Stash>,
    pub(crate) keep_deleted: Duration,
    pub uploaded_bytes: AtomicU64,
    /// Shared by whoever is between a file's arrival in the stash and its row.
    pub(crate) arrivals: tokio::sync::RwLock<()>,
    /// The ids of the files in the stash, by inode. It is a hint.
    known: Arc<Mutex<HashMap<u64, String>>>,
    mount: PathBuf,
    pager: Arc<Pager>,
}

impl Depot {
    pub(crate) fn open(
        store: Store,
        settings: &Settings,
        bucket: Bucket,
        folder: &Path,
        shared: Option<PathBuf>,
        pager: Arc<Pager>,
    ) -> Result<Self> {
        let stash = Stash(folder.join(STASH));
        fs::create_dir_all(&stash.0).with_context(|| format!("creating {}", stash.0.display()))?;
        fs::set_permissions(folder, Permissions::from_mode(0o700))?;
        // The outer one keeps other users out. The pager is handed the inner one.
        let shared = shared.map(|outer| {
            let create = || {
                fs::create_dir_all(outer.join(STASH))?;
                let found = outer.symlink_metadata()?;
                ensure!(found.is_dir() && found.uid() == 0, "it is a link, or another user's");
                Ok(fs::set_permissions(&outer, Permissions::from_mode(0o700))?)
            };
            create()
                .with_context(|| format!("creating {} (cluster.shared_pool)", outer.display()))?;
            anyhow::Ok(Stash(outer.join(STASH)))
        });
        let whole = stash.list()?.into_iter().filter(|(id, path)| path.ends_with(id));
        let known =
            whole.filter_map(|(id, path)| Some((path.metadata().ok()?.ino(), id))).collect();
        Ok(Self {
            store,
            bucket,
            stash,
            shared: shared.transpose()?,
            keep_deleted: Duration::from_secs(settings.keep_deleted_seconds.into()),
            uploaded_bytes: 0.into(),
            arrivals: Default::default(),
            known: Arc::new(Mutex::new(known)),
            mount: folder.join(MOUNT),
            pager,
        })
    }

    /// Lets other nodes fetch a parcel that this one has whole. A file is read only the first time
    /// that any parcel has it.
    pub async fn describe(
        &self,
        id: &str,
        scope: &str,
        files: Vec<(String, PathBuf)>,
    ) -> Result<()> {
        let _arriving = self.arrivals.read().await;
        let (stash, known, scope) = (self.stash.clone(), self.known.clone(), scope.to_owned());
        let describe = move |(path, file): (String, PathBuf)| {
            let chunks = match index_in(&stash, &known, &file) {
                Some(index) => index,
                None => take_in(&stash, &known, &file, &scope)
                    .with_context(|| format!("reading {}", file.display()))?,
            };
            let id = Index::id_of(&chunks);
            anyhow::Ok(FileRecord { path, id, chunks, folder: String::new(), is_stored: false })
        };
        let records =
            spawn_blocking(move || files.into_iter().map(describe).collect::<Result<Vec<_>>>());
        let records = records.await??;
        self.store.describe(id, &records).await?;
        let (stash, Some(shared)) = (self.stash.clone(), self.shared.clone()) else {
            return Ok(());
        };
        let share = move || {
            for FileRecord { id, .. } in
                records.iter().filter(|it| !shared.path(&it.id, "").exists())
            {
                [TABLES, ""]
                    .iter()
                    .try_for_each(|end| shared.put(&stash.path(id, end), id, end))?;
            }
            anyhow::Ok(())
        };
        if let Err(error) = spawn_blocking(share).await? {
            tracing::warn!("other nodes will fetch what the shared pool lacks: {error:#}");
        }
        Ok(())
    }

    /// The shared pool's copy of one of this node's files.
    pub fn shared_copy(&self, original: &Path) -> Option<PathBuf> {
        let shared = self.shared.as_ref()?;
        let id = id_in(&self.stash, &self.known, original)?;
        Some(shared.path(&id, "")).filter(|copy| copy.exists())
    }

    /// Where a snapshot's image lies in the shared pool, if it does.
    pub fn shared_image(&self, snapshot: &str) -> Option<PathBuf> {
        Some(self.shared.as_ref()?.path(snapshot, ".image"))
    }

    /// What another node asks for. It blocks.
    pub fn piece(&self, file: &str, chunk: u64, blocks: u64) -> Result<Vec<u8>> {
        self.stash.cut(file, chunk, blocks)
    }

    /// Takes hold of a parcel, and shows its files. Only its small ones are fetched.
    pub async fn visit(&self, id: &str) -> Result<Visit> {
        ensure!(self.store.hold(id, false).await?, Missing::Gone(id.into()));
        let (late, mut delay) = (Instant::now() + DESCRIBE_PATIENCE, Duration::from_millis(10));
        let (parcel, nodes) = loop {
            let (parcel, nodes) = self.sources(id).await?;
            if parcel.is_described {
                break (parcel, nodes);
            }
            ensure!(Instant::now() < late, Missing::Unreachable(id.into()));
            sleep(delay).await;
            delay = (delay * 2).min(Duration::from_millis(500));
        };
        let files = self.store.files(id).await?.into_iter().map(entry).collect();
        let visit = Visit { parcel, folder: self.mount.join(id), files };
        self.show(&visit, nodes).await?;
        let is_small = |file: &&Entry| {
            !file.path.starts_with("packs/")
                && Index::decode(&file.id, &file.index).is_ok_and(|index| index.bytes <= 1 << 20)
        };
        self.fetch(id, visit.files.iter().filter(is_small)).await?;
        Ok(visit)
    }

    /// The parcel as it is now, and the addresses of some nodes that have it.
    async fn sources(&self, id: &str) -> Result<(Parcel, Vec<String>)> {
        // A holder lets go only of what is durable by then, so they are read in this order.
        let mut holders = self.store.holders(id).await?;
        holders.retain(|holder| holder.node != self.store.node());
        let parcel = self.store.parcel(id).await?.ok_or_else(|| Missing::Gone(id.into()))?;
        // The latest come first, so that a parcel that many want spreads as a tree.
        let up = holders.iter().rev().filter(|holder| holder.is_up).take(MAX_SOURCES);
        let nodes: Vec<_> = up.map(|holder| holder.address.clone()).collect();
        if nodes.is_empty() && !parcel.is_durable {
            return Err(anyhow!(match holders.pop() {
                Some(holder) => Missing::Stranded(id.into(), holder.node),
                None => Missing::Gone(id.into()),
            }));
        }
        Ok((parcel, nodes))
    }

    async fn show(&self, visit: &Visit, nodes: Vec<String>) -> Result<()> {
        self.pager.ensure().await?;
        let (view, files) = (visit.parcel.id.clone(), visit.files.clone());
        self.pager.call(&Order::Show { view, files, nodes }).await.map(drop)
    }

    async fn fetch(&self, id: &str, files: impl Iterator<Item = &Entry>) -> Result<()> {
        let order =
            Order::Fetch { files: files.map(|it| it.id.clone()).collect(), patience: PATIENCE };
        self.pager.call(&order).await.map(drop).context(Missing::Unreachable(id.into()))
    }

    /// A file that is laid out like the guest's memory. Its template must be here, or visited.
    pub async fn image(&self, visit: &Visit, layout: Layout) -> Result<PathBuf> {
        let Parcel { id, snapshot_of, .. } = &visit.parcel;
        if let Some(image) = self.shared_image(id).filter(|image| image.exists()) {
            return Ok(image);
        }
        let (_, build) = snapshot_of.as_ref().context("it is no snapshot")?;
        let base = self.store.files(build).await?.into_iter().find(|it| it.path == files::MEMORY);
        let pack = |path: &String| {
            let found = visit.files.iter().find(|file| file.path == *path);
            found.map(|file| file.id.clone()).with_context(|| format!("{path} is missing"))
        };
        let name = format!("{id}.image");
        let order = Order::ShowImage {
            name: name.clone(),
            base: entry(base.context("its template has no memory")?),
            packs: layout.packs.iter().map(pack).collect::<Result<_>>()?,
            patches: layout.patches,
        };
        self.pager.call(&order).await.map(|_| self.mount.join(name))
    }

    /// Returns where each of its files then lies, whole and synced. After a failure, another call
    /// goes on from there.
    pub async fn fill(&self, visit: &Visit) -> Result<Vec<(String, PathBuf)>> {
        // Even if no source is found, those that it had may do, such as the shared pool.
        let found = self.sources(&visit.parcel.id).await;
        if let Ok((_, nodes)) = &found {
            self.show(visit, nodes.clone()).await?;
        }
        if let Err(error) = self.fetch(&visit.parcel.id, visit.files.iter()).await {
            return Err(found.err().unwrap_or(error));
        }
        let seal = |entry: &Entry| {
            let path = self.stash.path(&entry.id, "");
            let file = File::options().read(true).custom_flags(libc::O_NOFOLLOW).open(&path)?;
            fchown(&file, Some(0), Some(0))?;
            file.set_permissions(Permissions::from_mode(files::mode(entry.path.as_ref())))?;
            note(&self.stash, &self.known, &file, &entry.index)?;
            anyhow::Ok((entry.path.clone(), path))
        };
        visit.files.iter().map(seal).collect()
    }

    /// Ends the visits to all other parcels.
    pub async fn keep_visits(&self, ids: Vec<String>) -> Result<()> {
        self.pager.call(&Order::Keep(ids)).await.map(drop)
    }

    pub(crate) fn forget_all_but(&self, ids: &std::collections::HashSet<String>) {
        self.known.lock().retain(|_, id| ids.contains(id));
    }
}

type Known = Mutex<HashMap<u64, String>>;

fn entry(FileRecord { path, id, chunks, folder, .. }: FileRecord) -> Entry {
    Entry { path, id, index: chunks, folder }
}

fn id_in(stash: &Stash, known: &Known, file: &Path) -> Option<String> {
    let file = file.metadata().ok()?;
    let id = known.lock().get(&file.ino())?.clone();
    let stashed = stash.path(&id, "").metadata().ok()?;
    ((stashed.dev(), stashed.ino()) == (file.dev(), file.ino())).then_some(id)
}

fn index_in(stash: &Stash, known: &Known, file: &Path) -> Option<String> {
    let id = id_in(stash, known, file)?;
    fs::read_to_string(stash.path(&id, INDEX)).ok().filter(|index| Index::id_of(index) == id)
}

/// Returns its index.
fn take_in(stash: &Stash, known: &Known, path: &Path, scope: &str) -> Result<String> {
    let (file, tables) = (File::open(path)?, NamedTempFile::new_in(&stash.0)?);
    let index = Index::of(&file, scope, tables.as_file())?.encode();
    let id = Index::id_of(&index);
    tables.as_file().set_permissions(Permissions::from_mode(0o444))?;
    tables.as_file().sync_all()?;
    tables.persist(stash.path(&id, TABLES))?;
    stash.put(path, &id, "")?;
    note(stash, known, &file, &index).map(|()| index)
}

fn note(stash: &Stash, known: &Known, file: &File, index: &str) -> Result<()> {
    let (id, mut copy) = (Index::id_of(index), NamedTempFile::new_in(&stash.0)?);
    std::io::Write::write_all(&mut copy, index.as_bytes())?;
    copy.persist(stash.path(&id, INDEX))?;
    known.lock().insert(file.metadata()?.ino(), id);
    Ok(())
}
