//! `sandboxd top`.

use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::Result;
use sandboxd_api::{
    Activity, ListedSandbox, MeasuredSandbox, Memory, MemoryPressure, Overview, Usage,
};
use serde::Serialize;

use super::attach::terminal_size;
use crate::daemon::LocalDaemon;
use crate::print;
use crate::teams::{OfTeam, Teams, gather};

const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, clap::Args)]
pub struct Top {
    /// Print it once, as is done when stdout is no terminal
    #[arg(long, visible_alias = "no-stream")]
    once: bool,
    /// Print a JSON list, once
    #[arg(long)]
    json: bool,
}

impl Top {
    pub async fn run(self, teams: &Teams<impl LocalDaemon>) -> Result<()> {
        let is_live = !self.once && std::io::stdout().is_terminal();
        let (mut before, mut then) = (measure(teams).await?, Instant::now());
        loop {
            tokio::time::sleep(INTERVAL).await;
            let now = measure(teams).await?;
            let seconds = std::mem::replace(&mut then, Instant::now()).elapsed().as_secs_f64();
            let running = with_cpu_use(&before, &now, seconds);
            let pressure =
                now.iter().map(|it| it.item.memory_pressure).fold(MemoryPressure::None, Ord::max);
            if self.json {
                return print::json(&running);
            } else if !is_live {
                return show(&running, pressure, usize::MAX);
            }
            write!(std::io::stdout(), "\x1b[H\x1b[J")?;
            show(&running, pressure, usize::from(terminal_size().rows).saturating_sub(4))?;
            before = now;
        }
    }
}

async fn measure(teams: &Teams<impl LocalDaemon>) -> Result<Vec<OfTeam<Overview>>> {
    gather(&teams.all().await?, async |client| Ok(vec![client.overview().await?])).await
}

/// A sandbox that has a VM.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row<'a> {
    #[serde(flatten)]
    listed: &'a ListedSandbox,
    #[serde(skip_serializing_if = "Option::is_none")]
    team: Option<&'a str>,
    usage: RecentUsage<'a>,
    uses_browser: bool,
    activity: Option<Activity>,
    wake_millis: Option<f64>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct RecentUsage<'a> {
    #[serde(flatten)]
    total: &'a Usage,
    cpu_percent: f64,
}

/// The busiest comes first.
fn with_cpu_use<'a>(
    before: &[OfTeam<Overview>],
    now: &'a [OfTeam<Overview>],
    seconds: f64,
) -> Vec<Row<'a>> {
    let row = |(team, sandbox): (Option<&'a str>, &'a MeasuredSandbox)| {
        let (listed, total) = (&sandbox.listed, sandbox.usage.as_ref()?);
        let id = &listed.identity.sandbox_id;
        let earlier = before
            .iter()
            .flat_map(|it| &it.item.sandboxes)
            .find(|it| it.listed.identity.sandbox_id == *id);
        let earlier = earlier.and_then(|it| it.usage.as_ref()).unwrap_or(total);
        let used = (total.cpu_seconds - earlier.cpu_seconds).max(0.0);
        let usage = RecentUsage { total, cpu_percent: (used / seconds * 100.0).round() };
        let MeasuredSandbox { uses_browser, activity, wake_millis, .. } = *sandbox;
        Some(Row { listed, team, usage, uses_browser, activity, wake_millis })
    };
    let all = now.iter().flat_map(|of| of.item.sandboxes.iter().map(|it| (of.team.as_deref(), it)));
    let mut running: Vec<_> = all.filter_map(row).collect();
    running.sort_by(|a, b| b.usage.cpu_percent.total_cmp(&a.usage.cpu_percent));
    running
}

fn show(running: &[Row], pressure: MemoryPressure, most: usize) -> Result<()> {
    let mib = |bytes: u64| format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20));
    let cells = |Row { listed, usage, activity, .. }: &Row| {
        [
            listed.identity.sandbox_id.clone(),
            listed.identity.template_id.clone(),
            format!("{}%", usage.cpu_percent),
            mib(usage.total.memory.private_bytes),
            mib(usage.total.memory.guest_shared_bytes),
            format!("{} MiB", listed.memory_mb),
            match activity {
                None | Some(Activity::Awake) => "awake",
                Some(Activity::Asleep) => "asleep",
                Some(Activity::WaitingForMemory) => "waits for memory",
                Some(Activity::WaitingForDisk) => "waits for disk",
            }
            .into(),
        ]
    };
    let head = ["ID", "TEMPLATE", "CPU", "PRIVATE", "SHARED", "SIZE", "ACTIVITY"];
    print::table_of_teams(head, running.iter().take(most).map(|it| (it.team, cells(it))))?;
    let sum =
        |of: fn(&Memory) -> u64| mib(running.iter().map(|it| of(&it.usage.total.memory)).sum());
    let (held, saved) = (sum(|it| it.proportional_bytes), sum(|it| it.saved_bytes));
    let shortage = match pressure {
        MemoryPressure::None => "",
        MemoryPressure::Low => "; memory is low, so idle sandboxes sleep",
        MemoryPressure::High | MemoryPressure::Critical => {
            "; memory is short, so sandboxes take turns"
        }
    };
    print::line(&format!("\n{} running, in {held}; sharing saves {saved}{shortage}", running.len()))
}
