//! `sandboxd df`. It looks at the files and the database, so the daemon may be running or not.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::json;

use super::{open_database, print, single_thread};
use crate::config::Options;
use crate::data_dir::DataDir;
use crate::disk_use::{Kind, Part, measure};

const KINDS: [(Kind, &str); 6] = [
    (Kind::Template, "template"),
    (Kind::Snapshot, "snapshot"),
    (Kind::Sandbox, "sandbox"),
    (Kind::Volume, "volume"),
    (Kind::BuildCache, "build cache"),
    (Kind::Other, "other"),
];
/// No team's name has brackets.
const NO_TEAM: &str = "(server)";

#[derive(Debug, clap::Args)]
pub struct Df {
    #[command(flatten)]
    options: Options,
    /// List each template, snapshot, sandbox, volume and cache by name
    #[arg(short, long)]
    verbose: bool,
    /// Print that list as JSON, with sizes in bytes
    #[arg(long)]
    json: bool,
}

impl Df {
    pub fn run(self) -> Result<()> {
        let config = self.options.load()?;
        let data = DataDir::existing(&config.data_dir)?;
        let read = async { anyhow::Ok(open_database(&config).await?.inventory().await?) };
        let mut parts = measure(&data, &single_thread()?.block_on(read)?)?;
        parts.sort_by_key(|it| (it.team.clone(), it.kind, Reverse(it.bytes)));
        let total: u64 = parts.iter().map(|it| it.bytes).sum();
        if self.json {
            return print::json(&json!({"totalBytes": total, "parts": parts}));
        }
        if self.verbose { by_name(&parts) } else { by_team(&parts) }?;
        print::line(&format!("\n{} in {}", print::size(total), config.data_dir.display()))
    }
}

fn team(part: &Part) -> &str {
    part.team.as_deref().unwrap_or(NO_TEAM)
}

fn by_name(parts: &[Part]) -> Result<()> {
    let row = |it: &Part| {
        let kind = KINDS.iter().find(|kind| kind.0 == it.kind).map_or("", |kind| kind.1);
        [team(it).into(), kind.into(), it.name.clone(), print::size(it.bytes)]
    };
    print::table(["TEAM", "KIND", "NAME", "SIZE"], parts.iter().map(row))
}

fn by_team(parts: &[Part]) -> Result<()> {
    let mut teams = BTreeMap::<_, Vec<_>>::new();
    parts.iter().for_each(|part| teams.entry(team(part)).or_default().push(part));
    let row = |(team, parts): (&str, Vec<&Part>)| {
        let sum = |kind: Option<Kind>| {
            let some = parts.iter().filter(|it| kind.is_none_or(|kind| it.kind == kind));
            print::size(some.map(|it| it.bytes).sum())
        };
        let [templates, snapshots, sandboxes, volumes, cache, other] =
            KINDS.map(|it| sum(Some(it.0)));
        [team.into(), templates, snapshots, sandboxes, volumes, cache, other, sum(None)]
    };
    let head =
        ["TEAM", "TEMPLATES", "SNAPSHOTS", "SANDBOXES", "VOLUMES", "BUILD CACHE", "OTHER", "TOTAL"];
    print::table(head, teams.into_iter().map(row))
}
