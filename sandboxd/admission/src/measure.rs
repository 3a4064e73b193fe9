//! The background work that measures what each team stores on this node.
//!
//! Files are counted again only after a change, and the more there were, the longer it is until the
//! next count. Meanwhile each save counts at the size that was set aside for it.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use jiff::{SignedDuration, Timestamp};
use sandboxd_common::Result;
use sandboxd_store::{SnapshotCount, TeamId};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};

use crate::Admission;
use crate::disk_usage::{DiskUsage, last_change};

const LEAST_INTERVAL: Duration = Duration::from_millis(200);
const POLL_INTERVAL: Duration = Duration::from_millis(800);
/// Counting a file takes some microseconds, so it gets under a hundredth of a core.
const REST_PER_FILE: Duration = Duration::from_millis(1);
/// For a team that an old count may be holding back.
const URGENT_REST_PER_FILE: Duration = Duration::from_micros(100);
/// The times of files come from a coarse clock, so they may be this much too early.
const CLOCK_SLACK: SignedDuration = SignedDuration::from_millis(50);

#[derive(Clone, Debug)]
pub struct Folders {
    /// It has a folder for each team, named by the team's id.
    pub snapshots: PathBuf,
    pub templates: PathBuf,
    pub build_cache: PathBuf,
}

struct Measurer {
    admission: Arc<Admission>,
    folders: Arc<Folders>,
    /// When each count last ended. Those of an earlier daemon are taken to have ended at `started`.
    snapshots_counted: HashMap<TeamId, Instant>,
    started: Instant,
    templates_counted: Instant,
    /// When the last count of all teams' templates began, and how many files it found.
    templates_at: Timestamp,
    template_files: u64,
}

impl Admission {
    /// It never returns.
    pub(crate) async fn keep_measuring(self: Arc<Self>, folders: Folders) {
        let mut measurer = Measurer {
            admission: self.clone(),
            folders: folders.into(),
            snapshots_counted: HashMap::new(),
            started: Instant::now(),
            templates_counted: Instant::now(),
            templates_at: Timestamp::UNIX_EPOCH,
            template_files: 0,
        };
        let mut was_failing = false;
        loop {
            let outcome = measurer.count_snapshots().await.and(measurer.count_templates().await);
            if let Some(error) = outcome.as_ref().err().filter(|_| !was_failing) {
                tracing::warn!("measuring what teams store: {error}");
            }
            was_failing = outcome.is_err();
            sleep(LEAST_INTERVAL).await;
            let _ = timeout(POLL_INTERVAL, self.storage.changed.notified()).await;
        }
    }
}

impl Measurer {
    async fn count_snapshots(&mut self) -> Result<()> {
        let (admission, folders) = (self.admission.clone(), self.folders.clone());
        let changes = spawn_blocking(move || snapshot_changes(&folders)).await??;
        for (team, used) in &mut admission.storage.space.lock().teams {
            if !changes.contains_key(team) {
                used.snapshots = SnapshotCount::default();
            }
        }
        for (team, changed_at) in changes {
            let before = admission.storage.space.lock().of(&team);
            let has_changed =
                before.new_snapshots > 0 || changed_at + CLOCK_SLACK >= before.snapshots.at;
            let counted = *self.snapshots_counted.get(&team).unwrap_or(&self.started);
            if !has_changed || !has_rested(counted, before.snapshots.files, self.is_short(&team)) {
                continue;
            }
            let (folder, at) = (self.folders.snapshots.join(team.as_str()), Timestamp::now());
            let DiskUsage { bytes, files, .. } =
                spawn_blocking(move || DiskUsage::of(&folder)).await?;
            let mut space = admission.storage.space.lock();
            let used = space.of_mut(&team);
            used.snapshots = SnapshotCount { bytes, files, at };
            used.new_snapshots -= before.new_snapshots;
            self.snapshots_counted.insert(team, Instant::now());
        }
        Ok(())
    }

    /// Counts them for all teams at once, since they lie in one folder.
    async fn count_templates(&mut self) -> Result<()> {
        let (admission, folders) = (self.admission.clone(), self.folders.clone());
        let changed_at =
            spawn_blocking(move || last_change(&[&folders.templates, &folders.build_cache]))
                .await?;
        let before = admission.storage.space.lock().teams.clone();
        let has_changed = before.values().any(|used| used.new_templates > 0)
            || changed_at + CLOCK_SLACK >= self.templates_at;
        let is_urgent = || before.keys().any(|team| self.is_short(team));
        if !has_changed || !has_rested(self.templates_counted, self.template_files, is_urgent()) {
            return Ok(());
        }

        let (folders, at) = (self.folders.clone(), Timestamp::now());
        let mut stock = admission.store.captured_templates().await?;
        // The others are variants.
        stock.retain(|row| !row.id.contains('@'));
        let owned = admission.store.team_files().await?;
        let count = move || {
            // Templates link to the layers and the kernel of stock ones, which are nobody's.
            let mut shared = DiskUsage::default();
            stock.iter().for_each(|row| shared.add(&folders.templates.join(&row.build_id)));
            let (mut bytes, mut files) = (HashMap::new(), 0);
            for (team, owned) in owned {
                let mut usage = shared.clone();
                owned.templates.iter().for_each(|id| usage.add(&folders.templates.join(id)));
                owned.cached.iter().for_each(|id| usage.add(&folders.build_cache.join(id)));
                bytes.insert(team, usage.bytes - shared.bytes);
                files += usage.files - shared.files;
            }
            (bytes, files)
        };
        let (bytes, files) = spawn_blocking(count).await?;

        let mut space = admission.storage.space.lock();
        space.set_for_all(bytes, |used| &mut used.templates);
        before.iter().for_each(|(team, was)| space.of_mut(team).new_templates -= was.new_templates);
        (self.templates_counted, self.templates_at, self.template_files) =
            (Instant::now(), at, files);
        Ok(())
    }

    /// Whether the team is near its limit, or would be if its estimates doubled.
    fn is_short(&self, team: &TeamId) -> bool {
        let used = self.admission.storage.space.lock().of(team);
        self.admission.storage_left(team) <= used.unmeasured().max(used.here() / 4)
    }
}

fn has_rested(since: Instant, files: u64, is_urgent: bool) -> bool {
    let per_file = if is_urgent { URGENT_REST_PER_FILE } else { REST_PER_FILE };
    since.elapsed() >= per_file * files.try_into().unwrap_or(u32::MAX)
}

/// When each team last gained or lost a snapshot or a pack. This blocks the thread.
fn snapshot_changes(folders: &Folders) -> anyhow::Result<HashMap<TeamId, Timestamp>> {
    let teams = std::fs::read_dir(&folders.snapshots)
        .with_context(|| format!("reading {}", folders.snapshots.display()))?;
    let describe = |entry: std::fs::DirEntry| {
        let team = entry.file_name().to_string_lossy().into_owned().into();
        (team, last_change(&[&entry.path(), &entry.path().join("packs")]))
    };
    Ok(teams.flatten().map(describe).collect())
}
