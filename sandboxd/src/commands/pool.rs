//! `sandboxd pool`. It looks at the files and the processes, so the daemon may be running or not.

use std::fs;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use sandboxd_jail::{inside, jailed_pids};
use sandboxd_snapshot::{MemoryUse, SnapshotStore, Tier, TierKind, Usage};
use serde::Serialize;

use crate::config::Options;
use crate::data_dir::DataDir;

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
    snapshots: Usage,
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
    name: String,
    bytes: u64,
}

impl Pool {
    pub fn run(self) -> Result<()> {
        let config = self.options.load()?;
        let data = DataDir::existing(&config.data_dir)?;
        let tiers =
            Tier::list(&config.pool.tiers, &data.pool()).into_iter().map(|tier| TierReport {
                kind: tier.kind,
                files: items(&tier.folder),
                folder: tier.folder,
                capacity_bytes: tier.capacity,
            });
        let snapshot_stores = fs::read_dir(data.snapshots()).into_iter().flatten();
        let usages = snapshot_stores.map(|team| Ok(SnapshotStore::open(team?.path())?.usage()));
        // A waiting jailer maps no template.
        let vms = jailed_pids(&data.slots())?
            .into_iter()
            .filter_map(|pid| MemoryUse::of(pid, inside::TEMPLATE).ok());
        let vms: Vec<_> =
            vms.filter(|vm| vm.guest_private_bytes + vm.guest_shared_bytes > 0).collect();
        let report = Report {
            tiers: tiers.collect(),
            templates: items(&data.templates()),
            snapshots: usages.sum::<Result<_>>()?,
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
                .map(|item| format!("{:>14}  {}\n", mib(item.bytes), item.name))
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
            "{snapshots} snapshots take {} of disk; sharing and {compressed_packs} compressed \
             packs save {}",
            mib(stored_bytes),
            mib(unshared_bytes.saturating_sub(stored_bytes))
        )?;
        let (used, saved) = (mib(self.vm_bytes), mib(self.vm_saved_bytes));
        Ok(writeln!(
            out,
            "{} VMs take {used} of memory; sharing the pages that they map saves {saved}",
            self.vms
        )?)
    }
}

/// A folder counts with all that it holds.
fn items(folder: &Path) -> Vec<Item> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut items: Vec<_> = entries
        .filter_map(|entry| {
            let inner: u64 = items(&entry.path()).iter().map(|item| item.bytes).sum();
            Some(Item {
                name: entry.file_name().into_string().ok()?,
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
