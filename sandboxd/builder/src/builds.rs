//! Accepts builds, queues them, and records how each has ended.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use parking_lot::Mutex;
use sandboxd_artifacts::{DEFAULT_TAG, Name, parse_tags};
use sandboxd_common::{Error, KeyedLocks, Result, Tasks, catch_panic, seconds};
use sandboxd_snapshot::Template;
use sandboxd_store::{BuildRecord, BuildStatus, SnapshotFilter, TeamId, now};
use sandboxd_templates::Resize;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::build::Build;
use crate::cache::BuildCache;
use crate::log::Log;
use crate::plan::Plan;
use crate::tools::BuildTools;

const CUT_SHORT: &str = "the daemon stopped during the build; start it again, and it goes on from \
    its last finished step";
const DATABASE_DOWN: &str = "the database was not available; start the build again";
const RECORD_RETRY_DELAY: Duration = Duration::from_secs(2);

/// The template and its fingerprint, or the reason for the failure.
type Outcome = Result<(Arc<Template>, String), String>;

#[derive(Debug)]
pub struct NewBuild {
    pub name: Name,
    pub tags: Vec<String>,
    pub size: Resize,
    /// The largest size that creates will ask for.
    pub largest: Resize,
    pub free_disk_mib: Option<u32>,
}

#[derive(Debug)]
pub struct Builds {
    tools: Arc<BuildTools>,
    tasks: Tasks,
    turns: Semaphore,
    /// A team has one build at most in the line for `turns`, so it can't crowd out the others.
    team_turns: KeyedLocks<TeamId>,
    /// The builds that are running or waiting to, by their ids.
    running: Mutex<HashMap<String, (BuildRecord, CancellationToken)>>,
}

impl Builds {
    pub fn new(tools: Arc<BuildTools>, tasks: Tasks) -> Arc<Self> {
        let turns = Semaphore::new(tools.settings.concurrent.get().into());
        Arc::new(Self {
            tools,
            tasks,
            turns,
            team_turns: KeyedLocks::default(),
            running: Mutex::default(),
        })
    }

    /// Marks as failed the builds that an earlier daemon on this node was running.
    pub async fn fail_interrupted(store: &sandboxd_store::Store) -> Result<()> {
        Ok(store.fail_builds(None, CUT_SHORT).await?)
    }

    pub fn cache(&self) -> &BuildCache {
        &self.tools.cache
    }

    /// How many builds are running or waiting to.
    pub fn count(&self) -> usize {
        self.running.lock().len()
    }

    /// Cancels the builds of one of a team's templates, or of all.
    pub fn cancel(&self, team: &TeamId, name: Option<&str>) {
        let running = self.running.lock();
        running
            .values()
            .filter(|(build, _)| build.team == *team && name.is_none_or(|it| build.name == it))
            .for_each(|(_, token)| token.cancel());
    }

    /// Records a build, which then waits for its uploads and for [`Self::start`].
    pub async fn add(&self, team: &TeamId, new: NewBuild) -> Result<BuildRecord> {
        let BuildTools { settings, store, templates, .. } = &*self.tools;
        new.name.check_unreserved()?;
        let mut tags = parse_tags(&[new.tags, Vec::from_iter(new.name.tag)].concat())?;
        if tags.is_empty() {
            tags.push(DEFAULT_TAG.into());
        }
        let (name, usual) = (new.name.name, templates.default_shape());
        let shape = templates.shape_for_image(new.size)?;
        templates.resized(usual, new.largest)?;
        // The template's own files take none of the disk, and ext4 takes this much.
        let needed_mib = new.free_disk_mib.map(|free| free.saturating_add(free / 16 + 128));
        let larger =
            Resize { disk_mib: needed_mib.filter(|&it| it > shape.disk_mib), ..Resize::default() };
        let disk_mib = larger.applied_to(shape).disk_mib;
        if disk_mib > settings.max_disk_mib.max(usual.disk_mib) {
            return Err(Error::Invalid(format!(
                "minFreeDiskMb would take a disk of {disk_mib} MiB, which is over \
                 builds.max_disk_mib"
            )));
        }
        let filter = SnapshotFilter { name: Some(name.clone()), ..SnapshotFilter::default() };
        if !store.snapshots(team, &filter, 1).await?.is_empty() {
            return Err(Error::Conflict(format!("'{name}' is the name of a snapshot")));
        }
        templates.check_name_quota(team, 1 + tags.len()).await?;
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
        store.add_build(&build).await?;
        Ok(build)
    }

    /// Returns once the build is under way.
    pub async fn start(self: &Arc<Self>, build: BuildRecord, plan: Plan) -> Result<()> {
        plan.check()?;
        if plan.systemd == Some(true) {
            self.tools.templates.launcher.require_vms("systemd")?;
        }
        self.tools.admission.check_storage(&build.team, 0)?;
        let (this, (reply, begun)) = (self.clone(), oneshot::channel());
        // In a task, so that no row says `building` of a build that nobody runs.
        self.tasks.spawn(async move {
            let cancelled = match this.enqueue(&build) {
                Ok(cancelled) => cancelled,
                Err(error) => return drop(reply.send(Err(error))),
            };
            let begun = this.tools.store.begin_build(&build.id).await;
            let (goes_ahead, is_unsure) =
                (matches!(begun, Ok(true)), begun.as_ref().is_err_and(|it| it.is_unavailable()));
            let _ = reply.send(match begun {
                Ok(true) => Ok(()),
                Ok(false) => Err(started_before(&build)),
                Err(error) => Err(error.into()),
            });
            if goes_ahead {
                this.record(&build, this.run(&build, &plan, cancelled).await).await;
            } else if is_unsure {
                this.record(&build, Err(DATABASE_DOWN.into())).await;
            }
            this.tools.artifacts.references_changed();
            this.tools.admission.template_added(&build.team);
            this.running.lock().remove(&build.id);
            this.tools.cache.changed.notify_one();
        });
        begun.await.map_err(|_| Error::stopping())?
    }

    fn enqueue(&self, build: &BuildRecord) -> Result<CancellationToken> {
        let (mut running, most) = (self.running.lock(), self.tools.settings.queued_per_team);
        if running.contains_key(&build.id) {
            return Err(started_before(build));
        }
        if running.values().filter(|(other, _)| other.team == build.team).count() >= most as usize {
            return Err(Error::OverQuota(format!(
                "the team has the maximum number of concurrent builds, {most} \
                 (builds.queued_per_team)"
            )));
        }
        let cancelled = CancellationToken::new();
        running.insert(build.id.clone(), (build.clone(), cancelled.clone()));
        Ok(cancelled)
    }

    async fn run(&self, build: &BuildRecord, plan: &Plan, cancelled: CancellationToken) -> Outcome {
        let (store, log, done) = (&self.tools.store, Log::default(), CancellationToken::new());
        let longest = seconds(self.tools.settings.timeout_seconds);
        let steps = async {
            if self.turns.available_permits() == 0 {
                log.say("Waiting for other builds (builds.concurrent)");
            }
            let place = self.team_turns.lock(build.team.clone()).await;
            let _turn = self.turns.acquire().await?;
            drop(place);
            let late = |_| anyhow!("the build took over {longest:?} (builds.timeout_seconds)");
            timeout(longest, Build::run(&self.tools, build, plan, &log)).await.map_err(late)?
        };
        let work = async {
            let _done = done.clone().drop_guard();
            let result = tokio::select! {
                _ = self.tasks.stopping() => Err(anyhow!(CUT_SHORT)),
                () = cancelled.cancelled() => Err(anyhow!("its template was deleted")),
                result = catch_panic(Box::pin(steps)) => result.flatten(),
            };
            result.map_err(|error| match error.downcast_ref() {
                // Its cause names the operator's hosts.
                Some(sandboxd_store::Error::Unavailable(_)) => {
                    tracing::warn!(build = build.id, "{error:#}");
                    log.fail(&anyhow!(DATABASE_DOWN))
                }
                _ => log.fail(&error),
            })
        };
        // Clients stop reading once a build has ended, so its last line is saved before that.
        let (result, ()) = tokio::join!(work, log.keep_saving(store, &build.id, &done));
        tracing::info!(
            template = build.name,
            build = build.id,
            succeeded = result.is_ok(),
            "a build has ended"
        );
        result
    }

    /// Waits for the database if that is not available.
    async fn record(&self, build: &BuildRecord, outcome: Outcome) {
        let store = &self.tools.store;
        loop {
            let recorded = match &outcome {
                Ok((template, fingerprint)) => {
                    store.finish_build(build, &template.id(), fingerprint).await
                }
                Err(reason) => store.fail_builds(Some(&build.id), reason).await,
            };
            let Err(error) = recorded else { return };
            if !error.is_unavailable() || !self.tasks.wait_to_retry(RECORD_RETRY_DELAY).await {
                return tracing::error!(build = build.id, "recording how a build ended: {error}");
            }
        }
    }
}

fn started_before(build: &BuildRecord) -> Error {
    Error::Conflict(format!("the build {} has been started before", build.id))
}
