//! `sandboxd usage`.

use std::io::Write;

use anyhow::Result;
use jiff::Timestamp;
use sandboxd_api::{UsageFilter, UsagePeriod, usage_as_csv};

use super::single_thread;
use crate::daemon::LocalDaemon;
use crate::teams::{Teams, gather};
use crate::{flags, print};

#[derive(Debug, clap::Args)]
pub struct Usage<L: LocalDaemon> {
    /// Such as 7d or 2027-01-01 [default: 30d]
    #[arg(long, value_name = "TIME", value_parser = flags::time)]
    since: Option<Timestamp>,
    /// [default: now]
    #[arg(long, value_name = "TIME", value_parser = flags::time)]
    until: Option<Timestamp>,
    /// One row for each hour, day or month, in UTC
    #[arg(long, default_value = "day", value_parser = period)]
    period: UsagePeriod,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// Print a JSON list
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    teams: Teams<L>,
}

fn period(text: &str) -> Result<UsagePeriod, &'static str> {
    serde_json::from_value(text.to_ascii_lowercase().into()).map_err(|_| "use hour, day or month")
}

impl<L: LocalDaemon> Usage<L> {
    pub fn run(self) -> Result<()> {
        let filter =
            UsageFilter { since: self.since, until: self.until, period: Some(self.period) };
        let read =
            async { gather(&self.teams.all().await?, async |it| it.usage(&filter).await).await };
        let rows: Vec<_> = single_thread()?.block_on(read)?.into_iter().map(|it| it.item).collect();
        if self.json {
            return print::json(&rows);
        }
        if self.csv {
            return Ok(std::io::stdout().write_all(&usage_as_csv(&rows)?)?);
        }
        let row = |it: sandboxd_api::TeamUsage| {
            [
                format!("{:.0}", it.start),
                it.team,
                it.sandboxes_started.to_string(),
                it.most_running.to_string(),
                format!("{:.0}", it.vcpu_seconds),
                format!("{:.0}", it.memory_gib_seconds),
                print::size(it.sent_bytes),
                print::size(it.received_bytes),
            ]
        };
        let head =
            ["START", "TEAM", "STARTED", "MOST", "VCPU-SECONDS", "GIB-SECONDS", "SENT", "RECEIVED"];
        print::table(head, rows.into_iter().map(row))
    }
}
