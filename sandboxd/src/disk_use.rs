//! Divides the data folder's space among the things that keep it.
//!
//! Templates and snapshots share files. Each file counts once, for the first thing that has it:
//! stock templates come first, then users' templates, snapshots, sandboxes and the build cache,
//! each oldest first. So the parts add up to what `du` finds.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use sandboxd_snapshot::SnapshotStore;
use sandboxd_store::{Holding, Inventory};
use serde::Serialize;
use walkdir::WalkDir;

use crate::data_dir::DataDir;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Kind {
    Template,
    Snapshot,
    Sandbox,
    Volume,
    BuildCache,
    Other,
}

#[derive(Debug, Serialize)]
pub struct Part {
    pub kind: Kind,
    /// None for what is the server's.
    pub team: Option<String>,
    pub name: String,
    pub bytes: u64,
}

/// A template's build, as people know it.
pub struct BuildName {
    pub id: String,
    pub team: Option<String>,
    pub name: String,
}

/// Names each build that something keeps. A build that several have may come more than once.
pub fn name_builds(all: &Inventory) -> Vec<BuildName> {
    let named = |of: &Holding, team: &Option<String>, name| {
        Some(BuildName { id: of.build_id.clone()?, team: team.clone(), name })
    };
    // The id of another size is that of its template, or of a user's build, and then `@<size>`.
    let captured = |it: &Holding| {
        let (root, size) = it.name.split_once('@').unwrap_or((&it.name, ""));
        let users = all.templates.iter().find(|user| user.build_id.as_deref() == Some(root));
        let (team, name) = users.map_or((&None, root), |it| (&it.team, &*it.name));
        named(it, team, if size.is_empty() { name.into() } else { format!("{name} ({size})") })
    };
    let (sizes, stock): (Vec<_>, Vec<_>) =
        all.captured.iter().partition(|it| it.name.contains('@'));
    let kept = all.snapshots.iter().chain(&all.sandboxes).chain(&all.checkpoints);
    (stock.into_iter().map(captured))
        .chain(all.templates.iter().map(|it| named(it, &it.team, it.name.clone())))
        .chain(sizes.into_iter().map(captured))
        .chain(kept.map(|it| named(it, &it.team, format!("an earlier build, for {}", it.name))))
        .flatten()
        .collect()
}

/// The paths of each snapshot, by its id.
struct Snapshots(HashMap<String, Arc<SnapshotStore>>);

impl Snapshots {
    fn find(folder: &Path) -> Result<Self> {
        let mut stores = HashMap::new();
        for team in entries(folder).into_iter().filter(|it| it.is_dir()) {
            let store = SnapshotStore::open(team)?;
            stores.extend(store.ids()?.flatten().map(|id| (id, store.clone())));
        }
        Ok(Self(stores))
    }

    fn paths(&self, of: &Holding) -> Vec<PathBuf> {
        let found = of.snapshot_id.as_ref().and_then(|id| Some(self.0.get(id)?.paths_of(id)));
        found.unwrap_or_default()
    }
}

#[derive(Default)]
struct Counter {
    /// The device and the inode of each file that has been counted.
    seen: HashSet<(u64, u64)>,
    parts: BTreeMap<(Kind, Option<String>, String), u64>,
}

impl Counter {
    /// Files may come and go meanwhile, so any that can't be read is left out.
    fn add(&mut self, kind: Kind, team: &Option<String>, name: &str, paths: &[PathBuf]) {
        let found = paths.iter().flat_map(|path| WalkDir::new(path).same_file_system(true));
        let bytes = self.count(found.flatten().filter_map(|entry| entry.metadata().ok()));
        if bytes > 0 || matches!(kind, Kind::Snapshot | Kind::Sandbox) {
            *self.parts.entry((kind, team.clone(), name.into())).or_default() += bytes;
        }
    }

    fn count(&mut self, files: impl Iterator<Item = fs::Metadata>) -> u64 {
        files.filter(|it| self.seen.insert((it.dev(), it.ino()))).map(|it| it.blocks() * 512).sum()
    }
}

pub fn measure(data: &DataDir, all: &Inventory) -> Result<Vec<Part>> {
    let (mut counter, snapshots) = (Counter::default(), Snapshots::find(&data.snapshots())?);
    let mut builds = HashSet::new();
    for build in name_builds(all).into_iter().filter(|it| builds.insert(it.id.clone())) {
        counter.add(Kind::Template, &build.team, &build.name, &[data.templates().join(build.id)]);
    }
    for it in &all.snapshots {
        counter.add(Kind::Snapshot, &it.team, &it.name, &snapshots.paths(it));
    }
    for it in all.sandboxes.iter().chain(&all.checkpoints) {
        let mut paths = snapshots.paths(it);
        paths.extend(it.slot.map(|slot| data.slots().join(format!("slot-{slot}"))));
        counter.add(Kind::Sandbox, &it.team, &it.name, &paths);
    }
    for it in &all.volumes {
        let folder = it.snapshot_id.iter().map(|id| data.volumes().join(id));
        counter.add(Kind::Volume, &it.team, &it.name, &folder.collect::<Vec<_>>());
    }
    for it in &all.cached {
        let (name, paths) = match snapshots.paths(it) {
            paths if !paths.is_empty() => ("finished steps", paths),
            _ => {
                let file =
                    data.builds().join("cache").join(it.snapshot_id.as_deref().unwrap_or("-"));
                (
                    if it.name.starts_with("upload ") { "uploads" } else { "layers and disks" },
                    vec![file],
                )
            }
        };
        counter.add(Kind::BuildCache, &it.team, name, &paths);
    }
    for path in entries(&data.path("")) {
        let name = match &*path.file_name().unwrap_or_default().to_string_lossy() {
            "slots" | "build-slots" => "standbys, spare slots and running builds",
            "pool" => "images of snapshots",
            "templates" | "snapshots" | "builds" | "volumes" | "volume-servers" => {
                "unfinished or about to be deleted"
            }
            "backup" => "kept for a backup that is under way",
            "cluster" => "indexes for other nodes",
            _ => "the database and keys",
        };
        counter.add(Kind::Other, &None, name, &[path]);
    }
    let parts = counter.parts.into_iter();
    Ok(parts.map(|((kind, team, name), bytes)| Part { kind, team, name, bytes }).collect())
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}
