//! Builds of users' templates, from the request to the row that says how it ended.
//!
//! ```text
//! parent's layers, or a pulled image --> steps, in a VM --> its disk as one more layer --> bake
//! ```
//!
//! Each arrow's result is cached, under a key that names the result before it.

mod builder;
mod cache;
mod log;
mod parent;
mod plan;
mod scope;
mod work;
mod workbench;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use parking_lot::Mutex;
use sandboxd_store::{BuildRecord, BuildStatus, SnapshotFilter, Store, TeamId, Unavailable, now};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use self::builder::Builder;
use self::cache::Files;
use self::log::Log;
pub use self::plan::{Parent, Plan, Step};
use crate::create::KeyLocks;
use crate::error::catch_panic;
use crate::name::parse_tags;
use crate::{BuildSettings, DEFAULT_TAG, Engine, Error, Name};

const CUT_SHORT: &str = "the daemon stopped during the build; start it again, and it goes on from \
    its last finished step";
const RECORD_RETRY_DELAY: Duration = Duration::from_secs(2);
const USUAL_MEMORY_MIB: u32 = 1024;

#[derive(Debug)]
pub struct NewBuild {
    pub name: Name,
    pub tags: Vec<String>,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
    /// The largest size that creates will ask for.
    pub most_cpus: Option<u32>,
    pub most_memory_mib: Option<u32>,
    pub free_disk_mib: Option<u32>,
}

#[derive(Debug)]
pub struct Builds {
    files: Files,
    turns: Semaphore,
    /// So that no team stands in line more than once.
    pub team_turns: KeyLocks,
    /// By id.
    running: Mutex<HashMap<String, (BuildRecord, CancellationToken)>>,
}

impl Builds {
    pub async fn open(folder: PathBuf, settings: &BuildSettings, store: &Store) -> Result<Self> {
        store.fail_builds(None, CUT_SHORT).await?;
        Ok(Self {
            files: Files::open(folder)?,
            turns: Semaphore::new(settings.concurrent.get().into()),
            team_turns: KeyLocks::default(),
            running: Mutex::default(),
        })
    }

    pub fn count(&self) -> usize {
        self.running.lock().len()
    }

    pub fn cancel(&self, team: &TeamId, name: &str) {
        let running = self.running.lock();
        running
            .values()
            .filter(|(build, _)| build.team == *team && build.name == name)
            .for_each(|(_, token)| token.cancel());
    }
}

impl Engine {
    /// It waits for its uploads, and then for [`Self::start_build`].
    pub async fn new_build(&self, team: &TeamId, new: NewBuild) -> Result<BuildRecord, Error> {
        new.name.check_unreserved()?;
        let mut tags = parse_tags(&[new.tags, Vec::from_iter(new.name.tag)].concat())?;
        if tags.is_empty() {
            tags.push(DEFAULT_TAG.into());
        }
        let (name, usual) = (new.name.name, self.usual_shape());
        let shape = self.resized(
            usual,
            new.cpus,
            new.memory_mib.or(Some(USUAL_MEMORY_MIB.min(self.settings.limits.max_memory_mib))),
        )?;
        self.resized(usual, new.most_cpus, new.most_memory_mib)?;
        // The template's own files take none of the disk, and ext4 takes this much.
        let disk_mib = new
            .free_disk_mib
            .map_or(0, |free| free.saturating_add(free / 16 + 128))
            .max(usual.disk_mib);
        if disk_mib > self.settings.builds.max_disk_mib.max(usual.disk_mib) {
            return Err(Error::Invalid(format!(
                "minFreeDiskMb would take a disk of {disk_mib} MiB, which is over \
                 builds.max_disk_mib"
            )));
        }
        let filter = SnapshotFilter { name: Some(name.clone()), ..SnapshotFilter::default() };
        if !self.store.snapshots(team, &filter, 1).await?.is_empty() {
            return Err(Error::Conflict(format!("'{name}' is the name of a snapshot")));
        }
        self.check_names(team, 1 + tags.len()).await?;
        let build = BuildRecord {
            id: uuid::Uuid::new_v4().to_string(),
            team: team.clone(),
            name,
            status: BuildStatus::Waiting,
            cpus: shape.cpus,
            memory_mib: shape.memory_mib,
            disk_mib,
            tags,
            created_at: now(),
            ..BuildRecord::default()
        };
        self.store.add_build(&build).await?;
        Ok(build)
    }

    /// Returns once it is under way.
    pub async fn start_build(
        self: &Arc<Self>,
        build: BuildRecord,
        plan: Plan,
    ) -> Result<(), Error> {
        plan.check()?;
        self.admission.check_disk()?;
        let (engine, (reply, begun)) = (self.clone(), tokio::sync::oneshot::channel());
        // In a task, so that no row says `building` of a build that nobody runs.
        self.tasks.spawn(async move {
            let cancelled = match engine.enlist(&build) {
                Ok(cancelled) => cancelled,
                Err(error) => return drop(reply.send(Err(error))),
            };
            let is_begun = engine.store.begin_build(&build.id).await.map_err(Error::from);
            let result = is_begun
                .and_then(|is_begun| is_begun.then_some(()).ok_or_else(|| started_before(&build)));
            let goes_ahead = result.is_ok();
            let _ = reply.send(result);
            if goes_ahead && let Err(error) = engine.run_build(&build, &plan, cancelled).await {
                tracing::error!(build = build.id, "recording how a build ended: {error:#}");
            }
            engine.note_named();
            engine.builds.running.lock().remove(&build.id);
            engine.builds.files.changed.notify_one();
        });
        begun.await.map_err(|_| Error::stopping())?
    }

    fn enlist(&self, build: &BuildRecord) -> Result<CancellationToken, Error> {
        let (mut running, most) =
            (self.builds.running.lock(), self.settings.builds.queued_per_team);
        if running.contains_key(&build.id) {
            return Err(started_before(build));
        }
        if running.values().filter(|(other, _)| other.team == build.team).count() >= most as usize {
            return Err(Error::OverQuota(format!(
                "the team already has {most} builds under way (builds.queued_per_team)"
            )));
        }
        Ok(running
            .entry(build.id.clone())
            .or_insert((build.clone(), CancellationToken::new()))
            .1
            .clone())
    }

    async fn run_build(
        self: &Arc<Self>,
        build: &BuildRecord,
        plan: &Plan,
        cancelled: CancellationToken,
    ) -> Result<()> {
        let (log, done) = (Log::default(), CancellationToken::new());
        let time_limit = Duration::from_secs(self.settings.builds.timeout_seconds.get().into());
        let steps = async {
            if self.builds.turns.available_permits() == 0 {
                log.say("Waiting for other builds (builds.concurrent)");
            }
            let place = self.builds.team_turns.lock(&build.team, "build").await;
            let _turn = self.builds.turns.acquire().await?;
            drop(place);
            let late = |_| anyhow!("the build took over {time_limit:?} (builds.timeout_seconds)");
            timeout(time_limit, Builder::build(self, build, plan, &log)).await.map_err(late)?
        };
        let work = async {
            let _done = done.clone().drop_guard();
            let result = tokio::select! {
                _ = self.stopping() => Err(anyhow!(CUT_SHORT)),
                () = cancelled.cancelled() => Err(anyhow!("its template was deleted")),
                result = catch_panic(Box::pin(steps)) => result.flatten(),
            };
            result.map_err(|error| log.fail(&error))
        };
        // Clients stop reading once it has ended, so the last line comes first.
        let (result, ()) = tokio::join!(work, log.keep_saving(&self.store, &build.id, &done));
        tracing::info!(
            template = build.name,
            build = build.id,
            succeeded = result.is_ok(),
            "a build has ended"
        );
        loop {
            let recorded = match &result {
                Ok((template, fingerprint)) => {
                    self.store.finish_build(build, &template.id(), fingerprint).await
                }
                Err(reason) => self.store.fail_builds(Some(&build.id), reason).await,
            };
            let may_pass = recorded.as_ref().is_err_and(|error| error.is::<Unavailable>());
            if !may_pass || timeout(RECORD_RETRY_DELAY, self.stopping()).await.is_ok() {
                return recorded;
            }
        }
    }
}

fn started_before(build: &BuildRecord) -> Error {
    Error::Conflict(format!("the build {} has been started before", build.id))
}
