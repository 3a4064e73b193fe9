//! Other nodes' templates and snapshots. One is first read through the pager, block by block, while
//! the rest of it is fetched in the background. Once whole, it is installed as this node's own.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::FutureExt;
use parking_lot::Mutex;
use sandboxd_artifacts::Need;
use sandboxd_common::seconds;
use sandboxd_sandbox::Registry;
use sandboxd_snapshot::{Snapshot, Template};
use sandboxd_store::{Artifact, OwnReplica, TeamId};
use tokio::sync::{OnceCell, RwLock};
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::Replicator;
use crate::exchange::RemoteArtifact;

const RETRY_DELAY: Duration = Duration::from_secs(1);
/// How many replicas a pass looks at beside those that are marked.
const CHECKED_IN_TURN: u32 = 64;

#[derive(Debug, Default)]
pub struct Remotes {
    open: Mutex<Open>,
    /// Whoever opens or uses a remote artifact takes this to read, and [`Replicator::tidy`] takes
    /// it to write, so that none is closed under its user.
    in_use: RwLock<()>,
    /// The last of the replicas that [`Replicator::tidy`] has looked at in turn.
    cursor: Mutex<String>,
}

#[derive(Debug, Default)]
struct Open {
    /// Tells one run of the pager from the next.
    pager: u64,
    by_id: HashMap<String, Arc<Remote>>,
}

#[derive(Debug)]
struct Remote {
    source: RemoteArtifact,
    /// The artifact as the pager shows it.
    view: Opened,
    /// A snapshot's memory as one file, or none if it can't be mapped.
    memory: OnceCell<Option<PathBuf>>,
    /// This node's own copy, which this keeps from garbage collection until a row does.
    installed: OnceLock<Opened>,
    fetching: tokio::sync::Mutex<()>,
    closed: CancellationToken,
}

#[derive(Debug)]
enum Opened {
    Template(Arc<Template>),
    Snapshot(Arc<Snapshot>),
}

impl Opened {
    fn is_held(&self) -> bool {
        match self {
            Self::Template(template) => Arc::strong_count(template) > 1,
            Self::Snapshot(snapshot) => Arc::strong_count(snapshot) > 1,
        }
    }
}

impl Remotes {
    pub fn has(&self, id: &str) -> bool {
        self.open.lock().by_id.contains_key(id)
    }

    /// The id of a file of a template that is open remotely.
    pub fn file_id(&self, path: &Path) -> Option<String> {
        let folder = path.parent()?;
        let remote = self.open.lock().by_id.get(folder.file_name()?.to_str()?)?.clone();
        Some(remote.source.file_id(path.strip_prefix(&remote.source.folder).ok()?)?.into())
    }
}

impl Replicator {
    /// Whether an artifact may be returned before all of it is here.
    pub(super) fn may_be_partial(&self, need: Need) -> bool {
        need == Need::Readable && self.fetches_on_demand
    }

    pub(super) async fn remote_template(&self, id: &str, need: Need) -> Result<Arc<Template>> {
        let _in_use = self.remotes.in_use.read().await;
        let remote = self.open_remote(id).await?;
        if let (Opened::Template(template), true) = (&remote.view, self.may_be_partial(need)) {
            return Ok(template.clone());
        }
        self.install(&remote).await?;
        Ok(self.local.templates.open(id)?)
    }

    /// Returns the snapshot and its memory if they can be read where they are. Otherwise it
    /// installs the snapshot on this node, and returns none.
    pub(super) async fn remote_snapshot(
        &self,
        team: &TeamId,
        id: &str,
        need: Need,
    ) -> Result<Option<(Arc<Snapshot>, PathBuf)>> {
        let _in_use = self.remotes.in_use.read().await;
        let remote = self.open_remote(id).await?;
        let (Opened::Snapshot(snapshot), Some((owner, _))) =
            (&remote.view, &remote.source.artifact.snapshot_of)
        else {
            bail!("{id} is no snapshot");
        };
        ensure!(owner == team, "{id} is another team's");
        let show_memory = async || {
            let snapshot = snapshot.clone();
            let layout = move || anyhow::Ok(snapshot.memory()?.and_then(|it| it.layout()));
            match spawn_blocking(layout).await?? {
                Some(layout) => self.cluster.exchange.image(&remote.source, layout).await.map(Some),
                None => Ok(None),
            }
        };
        if self.may_be_partial(need)
            && let Some(memory) = remote.memory.get_or_try_init(show_memory).await?
        {
            return Ok(Some((snapshot.clone(), memory.clone())));
        }
        self.install(&remote).await.map(|()| None)
    }

    /// The caller must hold `in_use`.
    async fn open_remote(&self, id: &str) -> Result<Arc<Remote>> {
        let _turn = self.turns.lock(id.into()).await;
        self.check_pager().await?;
        if let Some(remote) = self.remotes.open.lock().by_id.get(id) {
            return Ok(remote.clone());
        }
        self.admission.check_disk()?;
        self.unsettled.add([id.into()]);
        let source = self.cluster.exchange.open_remote(id).await?;
        let (name, folder, is_template) =
            (id.to_owned(), source.folder.clone(), source.artifact.snapshot_of.is_none());
        let open = move || match is_template {
            true => Template::open(folder).map(|it| Opened::Template(it.into())),
            false => Snapshot::remote(&name, folder).map(|it| Opened::Snapshot(it.into())),
        };
        let remote = Arc::new(Remote {
            view: spawn_blocking(open).await??,
            source,
            memory: OnceCell::new(),
            installed: OnceLock::new(),
            fetching: Default::default(),
            closed: CancellationToken::new(),
        });
        self.remotes.open.lock().by_id.insert(id.into(), remote.clone());
        self.install_in_background(remote.clone());
        Ok(remote)
    }

    fn install_in_background(&self, remote: Arc<Remote>) {
        let (this, id) = (self.clone(), remote.source.artifact.id.clone());
        // An image in the shared pool outlives the node that wrote it, so it needs no copy.
        if self.cluster.exchange.shared_image(&id).is_some_and(|image| image.exists()) {
            return;
        }
        let closed = remote.closed.clone();
        let install = async move {
            let mut delay = seconds(this.cluster.settings.fill_after_seconds);
            for attempt in 0_u64.. {
                sleep(std::mem::replace(&mut delay, RETRY_DELAY)).await;
                match this.install(&remote).await {
                    Ok(()) => return,
                    Err(error) if attempt == 0 => tracing::warn!("fetching {id}: {error:#}"),
                    Err(_) => {}
                }
            }
        };
        self.tasks.spawn_until_stopped(closed.run_until_cancelled_owned(install).map(drop));
    }

    /// Fetches all of an artifact, and links it into the data folder.
    async fn install(&self, remote: &Arc<Remote>) -> Result<()> {
        let (_alone, artifact) = (remote.fetching.lock().await, &remote.source.artifact);
        if remote.installed.get().is_none() {
            let files = self.cluster.exchange.fetch_all(&remote.source).await?;
            let store = match &artifact.snapshot_of {
                Some((team, _)) => Some(self.local.snapshots.of(team).await?),
                None => None,
            };
            let (local, remote) = (self.local.clone(), remote.clone());
            // On a thread of its own, so that a caller that gives up leaves no half of it.
            let install = move || {
                let (_alone, id) = (local.collecting.blocking_lock(), &remote.source.artifact.id);
                let installed = match &remote.view {
                    Opened::Template(view) => {
                        Opened::Template(local.templates.install(view, &files)?)
                    }
                    Opened::Snapshot(_) => {
                        let store = store.context("it has no team")?;
                        let found = store.get(id).filter(|it| it.origin().is_ok());
                        Opened::Snapshot(found.map_or_else(|| store.install(id, &files), Ok)?)
                    }
                };
                let _ = remote.installed.set(installed);
                local.loaded.unload_build(id);
                anyhow::Ok(())
            };
            spawn_blocking(install).await?.with_context(|| format!("storing {}", artifact.id))?;
        }
        self.note_whole(artifact).await
    }

    async fn note_whole(&self, artifact: &Artifact) -> Result<()> {
        let added = self.store.add_replica(&artifact.id, true).await;
        self.undurable.add([artifact.id.clone()]);
        let device =
            self.cluster.exchange.device.as_ref().filter(|_| artifact.snapshot_of.is_none());
        device.inspect(|device| device.note_change());
        Ok(added.map(drop)?)
    }

    /// Whether it has a folder here, finished or not.
    fn is_here(&self, artifact: &Artifact) -> bool {
        match &artifact.snapshot_of {
            Some((team, _)) => {
                self.local.snapshots.existing(team).is_some_and(|it| it.has(&artifact.id))
            }
            None => self.local.templates.folder.join(&artifact.id).exists(),
        }
    }

    fn is_installed(&self, artifact: &Artifact) -> bool {
        match &artifact.snapshot_of {
            Some((team, _)) => {
                self.local.snapshots.get(team, &artifact.id).is_ok_and(|it| it.origin().is_ok())
            }
            None => self.local.templates.open(&artifact.id).is_ok(),
        }
    }

    /// Starts a pager if there is none. A new one shows nothing of what the last one did.
    async fn check_pager(&self) -> Result<()> {
        let pager = self.cluster.pager.ensure().await?;
        let open = &mut *self.remotes.open.lock();
        if std::mem::replace(&mut open.pager, pager) != pager {
            for (id, remote) in open.by_id.drain() {
                remote.closed.cancel();
                self.local.loaded.unload_build(&id);
            }
        }
        Ok(())
    }

    /// Closes the remote artifacts that nothing needs, goes on with those that an earlier daemon
    /// was fetching, and stops being a replica of what is no longer here.
    pub(crate) async fn tidy(&self, sandboxes: &Registry) -> Result<()> {
        let Ok(alone) = self.remotes.in_use.try_write() else {
            return Ok(());
        };
        self.check_pager().await?;
        // Whoever holds one writes a row before dropping it, so holders are looked at before rows.
        let held = |(id, it): (&String, &Arc<Remote>)| it.view.is_held().then(|| id.clone());
        let mut needed: HashSet<_> =
            self.remotes.open.lock().by_id.iter().filter_map(held).collect();
        for record in sandboxes.all().iter().map(|sandbox| sandbox.record()) {
            needed.extend(record.base.iter().map(|base| base.snapshot.clone()));
            needed.insert(record.build_id.clone());
        }
        let still_open: HashSet<_> = {
            let by_id = &mut self.remotes.open.lock().by_id;
            by_id.extract_if(|id, _| !needed.contains(id)).for_each(|(_, it)| it.closed.cancel());
            by_id.keys().cloned().collect()
        };
        let shown = needed.iter().filter(|id| !id.is_empty());
        self.cluster.exchange.close_all_but(shown.cloned().collect()).await?;

        self.mark_all_once().await?;
        let after = self.remotes.cursor.lock().clone();
        let in_turn = self.store.own_replica_ids(&after, CHECKED_IN_TURN).await?;
        let last = in_turn.get(CHECKED_IN_TURN as usize - 1);
        *self.remotes.cursor.lock() = last.cloned().unwrap_or_default();
        self.unsettled.add(in_turn);
        let (marked, mut unfinished) = (self.unsettled.list(), Vec::new());
        let ids = Vec::from_iter(marked.ids.iter().filter(|id| !still_open.contains(*id)).cloned());
        for OwnReplica { artifact, is_whole, .. } in self.own_replicas(&ids).await? {
            match (self.is_here(&artifact), is_whole) {
                (true, true) if artifact.is_durable => {}
                (true, true) => self.undurable.add([artifact.id]),
                (true, false) if self.is_installed(&artifact) => self.note_whole(&artifact).await?,
                (_, false) if needed.contains(&artifact.id) => unfinished.push(artifact.id),
                _ => self.cluster.exchange.release(&artifact.id).await?,
            }
        }
        // Those that are open stay marked, so that they get a look once they are closed.
        marked.clear(|id| still_open.contains(id) || unfinished.contains(id));
        let _in_use = alone.downgrade();
        for id in unfinished {
            if let Err(error) = Box::pin(self.open_remote(&id)).await {
                tracing::debug!("fetching {id}: {error:#}");
            }
        }
        Ok(())
    }
}
