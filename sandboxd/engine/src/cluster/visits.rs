//! Templates and snapshots, wherever they are. Another node's is *visited*: it is read through the
//! pager, while the rest of it fills in behind, and is then made this node's own.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::FutureExt;
use parking_lot::Mutex;
use sandboxd_cluster::{Fetch, RemoteArtifact};
use sandboxd_snapshot::{Isolation, Snapshot, Template};
use sandboxd_store::{Artifact, Keep, TeamId};
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::Engine;
use crate::create::KeyLocks;
use crate::seed::Saved;

const RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Need {
    /// For a restore.
    Readable,
    /// For whatever links to its files, or would read them all.
    Whole,
}

impl Need {
    /// For a start that takes this much of a snapshot.
    pub fn of(keep: Keep) -> Self {
        if keep == Keep::Memory { Self::Readable } else { Self::Whole }
    }
}

#[derive(Debug, Default)]
pub(super) struct Visits {
    /// With the number of the pager that shows them.
    all: Mutex<(u64, HashMap<String, Arc<Remote>>)>,
    /// Shared by all who look one up, so that none is ended under them.
    gate: tokio::sync::RwLock<()>,
    pub turns: KeyLocks,
}

#[derive(Debug)]
struct Remote {
    visit: RemoteArtifact,
    seen: Either,
    /// None for a snapshot that can't be mapped.
    image: OnceCell<Option<PathBuf>>,
    /// This node's own copy, which this keeps until a row does.
    own: OnceLock<Either>,
    filling: tokio::sync::Mutex<()>,
    ended: CancellationToken,
}

#[derive(Debug)]
enum Either {
    Template(Arc<Template>),
    Snapshot(Arc<Snapshot>),
}

impl Either {
    fn is_held(&self) -> bool {
        match self {
            Self::Template(template) => Arc::strong_count(template) > 1,
            Self::Snapshot(snapshot) => Arc::strong_count(snapshot) > 1,
        }
    }
}

impl Engine {
    /// A container reads all of a snapshot anyway, and the host mounts its layers.
    fn may_wait(&self, need: Need) -> bool {
        need == Need::Readable
            && self.node().settings.fetch == Fetch::OnDemand
            && self.hypervisor().isolation() == Isolation::Vm
    }

    pub(crate) async fn open_template(
        self: &Arc<Self>,
        id: &str,
        need: Need,
    ) -> Result<Arc<Template>> {
        let node = match (self.library.open(id), &self.node) {
            (Err(_), Some(node)) => node,
            (opened, _) => return opened,
        };
        let _looking = node.visits.gate.read().await;
        let remote = Box::pin(self.visit(id)).await?;
        match &remote.seen {
            Either::Template(template) if self.may_wait(need) => Ok(template.clone()),
            _ => Box::pin(self.fill(&remote)).await.and_then(|()| self.library.open(id)),
        }
    }

    pub(crate) async fn saved(
        self: &Arc<Self>,
        team: &TeamId,
        id: &str,
        build_id: &str,
        need: Need,
    ) -> Result<Saved> {
        let own = self.snapshot_stores.get(team, id);
        let saved = |snapshot, template, image| {
            Ok(Saved { snapshot, build_id: build_id.into(), template, image })
        };
        let Some(node) = &self.node else {
            return saved(own?, self.library.open(build_id)?, None);
        };
        // Children that come later share the image of the first, for as long as that is mapped.
        let is_visited = node.visits.all.lock().1.contains_key(id);
        if own.is_err() || is_visited && self.may_wait(need) {
            let (template, _looking) =
                (self.open_template(build_id, need).await?, node.visits.gate.read().await);
            let remote = Box::pin(self.visit(id)).await?;
            let (Either::Snapshot(snapshot), Some((owner, _))) =
                (&remote.seen, &remote.visit.artifact.snapshot_of)
            else {
                anyhow::bail!("{id} is no snapshot");
            };
            ensure!(owner == team, "{id} is another team's");
            let lay_out = async || {
                let snapshot = snapshot.clone();
                let layout = move || anyhow::Ok(snapshot.memory()?.and_then(|it| it.layout()));
                match spawn_blocking(layout).await?? {
                    Some(layout) => node.exchange.image(&remote.visit, layout).await.map(Some),
                    None => Ok(None),
                }
            };
            if self.may_wait(need)
                && let Some(image) = remote.image.get_or_try_init(lay_out).await?
            {
                return saved(snapshot.clone(), template, Some(image.clone()));
            }
            Box::pin(self.fill(&remote)).await?;
        }
        let snapshot = self.snapshot_stores.get(team, id)?;
        let boots = snapshot.origin().map_or(true, |(_, hypervisor)| hypervisor.is_none());
        saved(
            snapshot,
            self.open_template(build_id, if boots { Need::Whole } else { need }).await?,
            None,
        )
    }

    pub(crate) async fn whole_snapshot(
        self: &Arc<Self>,
        team: &TeamId,
        id: &str,
    ) -> Result<Arc<Snapshot>> {
        let node = match (self.snapshot_stores.get(team, id), &self.node) {
            (Err(_), Some(node)) => node,
            (found, _) => return found,
        };
        let _looking = node.visits.gate.read().await;
        let remote = Box::pin(self.visit(id)).await?;
        Box::pin(self.fill(&remote)).await?;
        self.snapshot_stores.get(team, id)
    }

    /// The gate must be held.
    async fn visit(self: &Arc<Self>, id: &str) -> Result<Arc<Remote>> {
        let node = self.node();
        let _turn = node.visits.turns.lock(&TeamId::default(), id).await;
        self.check_pager().await?;
        if let Some(remote) = node.visits.all.lock().1.get(id) {
            return Ok(remote.clone());
        }
        self.admission.check_disk().map_err(anyhow::Error::new)?;
        let visit = node.exchange.visit(id).await?;
        let (name, folder, is_template) =
            (id.to_owned(), visit.folder.clone(), visit.artifact.snapshot_of.is_none());
        let open = move || match is_template {
            true => Template::open(folder).map(|it| Either::Template(it.into())),
            false => Snapshot::remote(&name, folder).map(|it| Either::Snapshot(it.into())),
        };
        let remote = Arc::new(Remote {
            seen: spawn_blocking(open).await??,
            visit,
            image: OnceCell::new(),
            own: OnceLock::new(),
            filling: Default::default(),
            ended: CancellationToken::new(),
        });
        node.visits.all.lock().1.insert(id.into(), remote.clone());
        self.fill_behind(remote.clone());
        Ok(remote)
    }

    fn fill_behind(self: &Arc<Self>, remote: Arc<Remote>) {
        let (engine, id) = (self.clone(), remote.visit.artifact.id.clone());
        // What the shared pool has outlives its node as it is.
        if self.node().exchange.shared_image(&id).is_some_and(|image| image.exists()) {
            return;
        }
        let ended = remote.ended.clone();
        let fill = async move {
            let mut delay = Duration::from_secs(engine.node().settings.fill_after_seconds.into());
            for attempt in 0_u64.. {
                sleep(std::mem::replace(&mut delay, RETRY_DELAY)).await;
                match engine.fill(&remote).await {
                    Ok(()) => return,
                    Err(error) if attempt == 0 => tracing::warn!("fetching {id}: {error:#}"),
                    Err(_) => {}
                }
            }
        };
        self.until_stopped(ended.run_until_cancelled_owned(fill).map(drop));
    }

    async fn fill(self: &Arc<Self>, remote: &Arc<Remote>) -> Result<()> {
        let (_alone, id) = (remote.filling.lock().await, &remote.visit.artifact.id);
        if remote.own.get().is_none() {
            let files = self.node().exchange.fill(&remote.visit).await?;
            let (engine, remote) = (self.clone(), remote.clone());
            // No caller's giving up leaves half of it.
            let install = move || {
                let _alone = engine.catalog.collecting.blocking_lock();
                let artifact = &remote.visit.artifact;
                let own = match (&remote.seen, &artifact.snapshot_of) {
                    (Either::Template(seen), _) => {
                        Either::Template(engine.library.install(seen, &files)?)
                    }
                    (_, owner) => {
                        let snapshot_store = engine
                            .snapshot_stores
                            .of(&owner.as_ref().context("it has no team")?.0)?;
                        let found =
                            snapshot_store.get(&artifact.id).filter(|it| it.origin().is_ok());
                        Either::Snapshot(
                            found
                                .map_or_else(|| snapshot_store.install(&artifact.id, &files), Ok)?,
                        )
                    }
                };
                let _ = remote.own.set(own);
                anyhow::Ok(())
            };
            spawn_blocking(install).await?.with_context(|| format!("storing {id}"))?;
            self.retire_build(id);
        }
        self.store.add_replica(id, true).await.map(drop)
    }

    fn is_whole(&self, artifact: &Artifact) -> bool {
        match &artifact.snapshot_of {
            Some((team, _)) => {
                self.snapshot_stores.get(team, &artifact.id).is_ok_and(|it| it.origin().is_ok())
            }
            None => self.library.open(&artifact.id).is_ok(),
        }
    }

    /// The next create opens it anew.
    fn retire_build(&self, id: &str) {
        let served = self.catalog.all().into_iter().filter(|served| served.build_id == id);
        served.for_each(|served| self.catalog.retire(&served.id));
    }

    /// A new pager shows nothing of what the last one did.
    async fn check_pager(&self) -> Result<()> {
        let (node, pager) = (self.node(), self.node().pager.ensure().await?);
        let (known, all) = &mut *node.visits.all.lock();
        if std::mem::replace(known, pager) != pager {
            for (id, remote) in all.drain() {
                remote.ended.cancel();
                self.retire_build(&id);
            }
        }
        Ok(())
    }

    /// Ends the visits that nothing needs, takes up those that an earlier daemon left, and lets go
    /// of what is no longer here.
    pub(super) async fn tidy_visits(self: &Arc<Self>) -> Result<()> {
        let node = self.node();
        let Ok(alone) = node.visits.gate.try_write() else {
            return Ok(());
        };
        self.check_pager().await?;
        // Whoever holds one writes its row before letting go, so they are looked at in this order.
        let held = |(id, it): (&String, &Arc<Remote>)| it.seen.is_held().then(|| id.clone());
        let mut needed: HashSet<_> = node.visits.all.lock().1.iter().filter_map(held).collect();
        for record in self.all().iter().map(|sandbox| sandbox.record()) {
            needed.extend(record.base.iter().map(|base| base.snapshot.clone()));
            needed.insert(record.build_id.clone());
        }
        let mut visited = HashSet::new();
        node.visits.all.lock().1.retain(|id, remote| {
            if !needed.contains(id) {
                remote.ended.cancel();
                return false;
            }
            visited.insert(id.clone())
        });
        let own_replicas = self.store.own_replicas().await?;
        let shown = own_replicas.iter().map(|it| &it.artifact.id).filter(|id| needed.contains(*id));
        node.exchange.close_all_but(shown.cloned().collect()).await?;

        let snapshots = self.snapshot_stores.list().into_iter().map(|(_, id)| id);
        let here: HashSet<_> = snapshots.chain(self.library.list()?).collect();
        let mut unfinished = Vec::new();
        for replica in own_replicas.into_iter().filter(|it| !visited.contains(&it.artifact.id)) {
            let id = replica.artifact.id.clone();
            match (here.contains(&id), replica.is_whole) {
                (true, true) => {}
                (true, false) if self.is_whole(&replica.artifact) => {
                    self.store.add_replica(&id, true).await?;
                }
                (_, false) if needed.contains(&id) => unfinished.push(id),
                _ => self.store.remove_replica(&id).await?,
            }
        }
        let _looking = alone.downgrade();
        for id in unfinished {
            if let Err(error) = Box::pin(self.visit(&id)).await {
                tracing::debug!("fetching {id}: {error:#}");
            }
        }
        Ok(())
    }
}
