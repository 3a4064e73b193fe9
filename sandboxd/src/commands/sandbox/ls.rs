//! `sandboxd ls`.

use anyhow::Result;
use jiff::Timestamp;
use serde_json::Value;

use super::pair;
use crate::client::{Client, text};
use crate::commands::print;

#[derive(Debug, clap::Args)]
pub struct Ls {
    /// The paused ones too
    #[arg(short, long)]
    all: bool,
    /// Only those with this metadata
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = pair)]
    label: Vec<(String, String)>,
    /// Print only their ids
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
    /// Print a JSON list
    #[arg(long)]
    json: bool,
}

impl Ls {
    pub async fn run(self, client: &Client) -> Result<()> {
        let state = if self.all { "" } else { "running" };
        let mut found = client.sandboxes(&[("state", state)]).await?;
        found.retain(|it| self.label.iter().all(|(key, value)| it["metadata"][key] == *value));
        if self.json {
            print::json(&found)
        } else if self.quiet {
            found.iter().try_for_each(|it| print::line(text(&it["sandboxID"])))
        } else {
            let head = ["ID", "TEMPLATE", "STATE", "STARTED", "TIMEOUT", "METADATA"];
            print::table(head, found.iter().map(row))
        }
    }
}

fn row(sandbox: &Value) -> [String; 6] {
    let field = |name| text(&sandbox[name]).to_owned();
    let since = |name| {
        field(name)
            .parse()
            .map_or(0, |time: Timestamp| Timestamp::now().duration_since(time).as_secs())
    };
    let metadata = sandbox["metadata"].as_object().into_iter().flatten();
    let labels: Vec<_> = metadata.map(|(key, value)| format!("{key}={}", text(value))).collect();
    [
        field("sandboxID"),
        field("templateID"),
        match field("pausedReason").split(';').next().unwrap_or_default() {
            "" => field("state"),
            reason => format!("paused: {reason}"),
        },
        format!("{} ago", span(since("startedAt"))),
        if field("state") == "running" {
            format!("in {}", span(-since("endAt")))
        } else if !field("expiresAt").is_empty() {
            format!("in {}", span(-since("expiresAt")))
        } else {
            "-".into()
        },
        labels.join(",").chars().take(80).collect(),
    ]
}

fn span(seconds: i64) -> String {
    let units = [(86_400, 'd'), (3600, 'h'), (60, 'm')];
    let (size, unit) = units.into_iter().find(|unit| seconds >= 2 * unit.0).unwrap_or((1, 's'));
    format!("{}{unit}", seconds.max(0) / size)
}
