//! `sandboxd webhook`.

use anyhow::Result;
use sandboxd_api::{Delivery, WebhookOptions};

use super::single_thread;
use crate::daemon::LocalDaemon;
use crate::print;
use crate::teams::Teams;

const LIFECYCLE: [&str; 6] = ["created", "updated", "paused", "resumed", "checkpointed", "killed"];

#[derive(Debug, clap::Args)]
pub struct Webhook<L: LocalDaemon> {
    #[command(flatten)]
    teams: Teams<L>,
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Debug, clap::Subcommand)]
enum Verb {
    /// Have events sent to a URL, and print the webhook's id
    Create {
        name: String,
        url: String,
        /// The type of the events that it takes [default: those of sandboxes' lives]
        #[arg(short, long = "type", value_name = "TYPE")]
        types: Vec<String>,
        /// What each request is signed with
        #[arg(long, env = "SANDBOXD_WEBHOOK_SECRET", hide_env_values = true)]
        secret: String,
    },
    /// List the webhooks, or the latest deliveries to one
    #[command(visible_alias = "list")]
    Ls {
        id: Option<String>,
        /// Print a JSON list
        #[arg(long)]
        json: bool,
    },
    /// Delete a webhook
    Rm { id: String },
}

impl<L: LocalDaemon> Webhook<L> {
    pub fn run(self) -> Result<()> {
        let client = self.teams.one()?;
        single_thread()?.block_on(async {
            match self.verb {
                Verb::Create { name, url, types, secret } => {
                    let usual = LIFECYCLE.map(|it| format!("sandbox.lifecycle.{it}")).into();
                    let new = WebhookOptions {
                        name: Some(name),
                        url: Some(url),
                        events: Some(if types.is_empty() { usual } else { types }),
                        enabled: None,
                        signature_secret: Some(secret),
                    };
                    print::line(&client.create_webhook(&new).await?.id)
                }
                Verb::Ls { id: None, json: true } => print::json(&client.webhooks().await?),
                Verb::Ls { id: None, json: false } => {
                    let rows = client.webhooks().await?.into_iter();
                    let rows = rows.map(|it| [it.id, it.name, it.enabled.to_string(), it.url]);
                    print::table(["ID", "NAME", "ENABLED", "URL"], rows)
                }
                Verb::Ls { id: Some(id), json: true } => {
                    print::json(&client.deliveries(&id).await?)
                }
                Verb::Ls { id: Some(id), json: false } => {
                    let head = ["EVENT", "SANDBOX", "ATTEMPTS", "NEXT", "RESULT"];
                    print::table(head, client.deliveries(&id).await?.into_iter().map(row))
                }
                Verb::Rm { id } => Ok(client.delete_webhook(&id).await?),
            }
        })
    }
}

fn row(it: Delivery) -> [String; 5] {
    let last = it.attempts.last().map(|last| last.error_message.as_deref().unwrap_or("delivered"));
    let next = it.next_attempt_at.map_or("-".into(), print::relative);
    [
        it.event_type,
        it.sandbox_id,
        it.attempts.len().to_string(),
        next,
        last.unwrap_or("waiting").into(),
    ]
}
