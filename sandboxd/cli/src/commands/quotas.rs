//! `sandboxd quotas`.

use anyhow::Result;

use super::single_thread;
use crate::daemon::LocalDaemon;
use crate::print;
use crate::teams::Teams;

#[derive(Debug, clap::Args)]
pub struct Quotas<L: LocalDaemon> {
    /// Print a JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    teams: Teams<L>,
}

impl<L: LocalDaemon> Quotas<L> {
    pub fn run(self) -> Result<()> {
        let client = self.teams.one()?;
        let quotas = single_thread()?.block_on(client.quotas())?;
        if self.json {
            return print::json(&quotas);
        }
        let count = |count: u64| count.to_string();
        let row = |name: &str, quota: sandboxd_api::Quota, show: fn(u64) -> String| {
            [name.into(), show(quota.used), quota.limit.map_or("none".into(), show)]
        };
        let rows = [
            row("sandboxes", quotas.sandboxes, count),
            row("cpus", quotas.cpus, count),
            row("memory", quotas.memory_mb, |mib| print::size(mib.saturating_mul(1 << 20))),
            row("storage", quotas.storage_bytes, print::size),
            row("variants", quotas.variants, count),
        ];
        print::table(["QUOTA", "USED", "LIMIT"], rows.into_iter())
    }
}
