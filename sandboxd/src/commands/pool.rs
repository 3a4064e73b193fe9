//! `sandboxd pool`. It looks at the files and the processes, so the daemon may be running or not.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io::Write;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::Result;
use sandboxd_jail::{inside, jailed_pids};
use sandboxd_snapshot::{MemoryUse, SnapshotStore, Tier, TierKind, TierPool, Usage};
use sandboxd_store::Inventory;
use serde::Serialize;

use super::{open_database, single_thread};
use crate::config::Options;
use crate::data_dir::DataDir;
use crate::disk_use::name_builds;

#[derive(Debug, clap::Args)]
pub struct Pool {
    #[command(flatten)]
    options: Options,
    /// Print it as JSON, with sizes in bytes
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    tiers: Vec<TierReport>,
    /// The originals, from which guests map whatever no tier has.
    templates: Vec<Item>,
    /// Its count leaves out the cached steps of builds, which its sizes include.
    snapshots: Usage,
    cached_steps: usize,
    /// The uploads and layers in `builds/`.
    build_cache_bytes: u64,
    vms: usize,
    vm_bytes: u64,
    vm_saved_bytes: u64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct TierReport {
    kind: TierKind,
    folder: PathBuf,
    capacity_bytes: Option<u64>,
    files: Vec<Item>,
}

#[derive(Serialize)]
struct Item {
    /// The file's or the folder's.
    name: String,
    /// The template or the snapshot that it is of, if the database knows.
    of: Option<String>,
    bytes: u64,
}

impl Pool {
    pub fn run(self) -> Result<()> {
        let config = self.options.load()?;
        let data = DataDir::existing(&config.data_dir)?;
        let read = async { anyhow::Ok(open_database(&config).await?.inventory().await?) };
        // A cluster's node can be asked without its database.
        let inventory = single_thread()?.block_on(read).ok();
        let names = inventory.as_ref().map(|all| names(&data, all)).unwrap_or_default();
        let items = |folder: &Path| items(folder, &names);
        let tiers =
            Tier::list(&config.pool.tiers, &data.pool()).into_iter().map(|tier| TierReport {
                kind: tier.kind,
                files: items(&tier.folder),
                folder: tier.folder,
                capacity_bytes: tier.capacity,
            });
        let stores = fs::read_dir(data.snapshots()).into_iter().flatten();
        let stores = stores.map(|team| SnapshotStore::open(team?.path()));
        let stores: Vec<_> = stores.collect::<Result<_>>()?;
        let mut snapshots: Usage = stores.iter().map(|store| store.usage()).sum();
        let cached = inventory.iter().flat_map(|all| &all.cached).flat_map(|it| &it.snapshot_id);
        let cached: HashSet<_> = cached.filter(|id| stores.iter().any(|it| it.has(id))).collect();
        snapshots.snapshots = snapshots.snapshots.saturating_sub(cached.len());
        // A waiting jailer maps no template.
        let vms = jailed_pids(&data.slots())?
            .into_iter()
            .filter_map(|pid| MemoryUse::of(pid, inside::TEMPLATE).ok());
        let vms: Vec<_> =
            vms.filter(|vm| vm.guest_private_bytes + vm.guest_shared_bytes > 0).collect();
        let report = Report {
            tiers: tiers.collect(),
            templates: items(&data.templates()),
            snapshots,
            cached_steps: cached.len(),
            build_cache_bytes: items(&data.builds()).iter().map(|item| item.bytes).sum(),
            vms: vms.len(),
            vm_bytes: vms.iter().map(|vm| vm.proportional_bytes).sum(),
            vm_saved_bytes: vms.iter().map(|vm| vm.saved_bytes).sum(),
        };
        let mut out = std::io::stdout();
        if self.json {
            return Ok(writeln!(out, "{:#}", serde_json::to_value(report)?)?);
        }
        report.print(&mut out)
    }
}

impl Report {
    fn print(&self, out: &mut impl Write) -> Result<()> {
        let list = |items: &[Item]| {
            items
                .iter()
                .map(|item| {
                    format!("{:>14}  {}\n", mib(item.bytes), item.of.as_ref().unwrap_or(&item.name))
                })
                .collect::<String>()
        };
        for TierReport { kind, folder, capacity_bytes, files } in &self.tiers {
            let (kind, used) = (
                format!("{kind:?}").to_lowercase(),
                mib(files.iter().map(|file| file.bytes).sum()),
            );
            let room =
                capacity_bytes.map(|bytes| format!(" of {}", mib(bytes))).unwrap_or_default();
            write!(out, "{kind} tier {}: {used}{room}\n{}", folder.display(), list(files))?;
        }
        write!(out, "builds of templates, in the data folder:\n{}", list(&self.templates))?;
        let Usage { snapshots, stored_bytes, unshared_bytes, compressed_packs } = self.snapshots;
        writeln!(
            out,
            "{snapshots} snapshots and {} cached steps of builds take {} of disk; sharing and \
             {compressed_packs} compressed packs save {}",
            self.cached_steps,
            mib(stored_bytes),
            mib(unshared_bytes.saturating_sub(stored_bytes))
        )?;
        writeln!(out, "builds' uploads and layers take {} of disk", mib(self.build_cache_bytes))?;
        let (used, saved) = (mib(self.vm_bytes), mib(self.vm_saved_bytes));
        Ok(writeln!(
            out,
            "{} VMs take {used} of memory; sharing the pages that they map saves {saved}",
            self.vms
        )?)
    }
}

/// What people call each build, each snapshot, and each file of a build. The keys are the first
/// two's ids, and the files' inodes, which their copies in a tier are named after.
fn names(data: &DataDir, all: &Inventory) -> HashMap<String, String> {
    let mut names = HashMap::new();
    let mut add = |key: String, team: &Option<String>, name: &str| {
        names
            .entry(key)
            .or_insert(team.as_ref().map_or(name.into(), |team| format!("{team}/{name}")));
    };
    for build in name_builds(all) {
        for file in fs::read_dir(data.templates().join(&build.id)).into_iter().flatten().flatten() {
            let name = format!("{}, {}", build.name, file.file_name().display());
            add(file.ino().to_string(), &build.team, &name);
        }
        add(build.id, &build.team, &build.name);
    }
    for it in all.snapshots.iter().chain(&all.sandboxes).chain(&all.checkpoints) {
        it.snapshot_id.iter().for_each(|id| add(id.clone(), &it.team, &it.name));
    }
    names
}

/// A folder counts with all that it holds.
fn items(folder: &Path, names: &HashMap<String, String>) -> Vec<Item> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut items: Vec<_> = entries
        .filter_map(|entry| {
            let inner: u64 = items(&entry.path(), names).iter().map(|item| item.bytes).sum();
            let name = entry.file_name().into_string().ok()?;
            Some(Item {
                of: names.get(TierPool::original_of(&name).unwrap_or(&name)).cloned(),
                name,
                bytes: entry.metadata().ok()?.blocks() * 512 + inner,
            })
        })
        .collect();
    items.sort_by(|a, b| a.name.cmp(&b.name));
    items
}

fn mib(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}
