//! `sandboxd snapshot` and `snapshots`.

use anyhow::Result;
use sandboxd_api::NewSnapshot;
use sandboxd_client::Client;

use super::ls::has_labels;
use crate::daemon::LocalDaemon;
use crate::flags::{label_change, pair, seconds};
use crate::print;
use crate::teams::{Teams, gather};

#[derive(Debug, clap::Args)]
pub struct Snapshot {
    /// An id, or the start of one
    sandbox: String,
    /// What `run` takes as a template, and `template rm` removes [default: a random one]
    #[arg(value_name = "NAME[:TAG]")]
    name: Option<String>,
    /// Add a label to those that it has from the sandbox, or with KEY- leave one out
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = label_change)]
    label: Vec<(String, Option<String>)>,
    /// Delete it after this long, such as 12h or 7d
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    expires: Option<u32>,
    /// Describe it in JSON
    #[arg(long)]
    json: bool,
}

impl Snapshot {
    pub async fn run(self, client: &Client) -> Result<()> {
        let new = NewSnapshot {
            name: self.name,
            metadata: Some(self.label.into_iter().collect()),
            ttl_seconds: self.expires,
            ..NewSnapshot::default()
        };
        let saved = client.snapshot(&client.resolve(&self.sandbox).await?, &new).await?;
        if self.json { print::json(&saved) } else { print::line(&saved.snapshot_id) }
    }
}

#[derive(Debug, clap::Args)]
pub struct Snapshots {
    /// Only those with this label
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = pair)]
    label: Vec<(String, String)>,
    /// Print a JSON list
    #[arg(long)]
    json: bool,
}

impl Snapshots {
    pub async fn run(self, teams: &Teams<impl LocalDaemon>) -> Result<()> {
        let mut found = gather(&teams.all().await?, async |it| it.snapshots().await).await?;
        found.retain(|it| has_labels(&it.item.metadata, &self.label));
        if self.json {
            return print::json(&found);
        }
        let head = ["NAME", "CREATED", "EXPIRES", "SIZE", "SANDBOX", "TEMPLATE", "METADATA"];
        print::table_of_teams(head, found.iter().map(|it| (it.team.as_deref(), row(&it.item))))
    }
}

fn row(snapshot: &sandboxd_api::Snapshot) -> [String; 7] {
    [
        snapshot.snapshot_id.clone(),
        print::relative(snapshot.created_at),
        snapshot.expires_at.map_or("-".into(), print::relative),
        snapshot.size_bytes.map_or("-".into(), print::size),
        snapshot.sandbox_id.clone(),
        snapshot.template_id.clone().unwrap_or("-".into()),
        print::labels(&snapshot.metadata),
    ]
}
