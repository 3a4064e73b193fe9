//! `sandboxd mcp`.

use std::net::SocketAddr;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

use crate::daemon::{self, LocalDaemon};
use crate::mcp::{self, Settings};

#[derive(Debug, clap::Args)]
pub struct Mcp<L: LocalDaemon> {
    #[command(flatten)]
    settings: Settings,
    /// Serve HTTP there, not stdio. Each /mcp/<name> has its own sandbox, and takes an API key as a
    /// bearer token
    #[arg(long, value_name = "ADDRESS", conflicts_with_all = ["name", "sandbox"])]
    http: Option<SocketAddr>,
    /// Take requests that have this Origin header, such as https://app.example.com:443
    #[arg(long, value_name = "ORIGIN", requires = "http")]
    allow_origin: Vec<String>,
    /// Keep the sandbox when the client leaves, and find it again by this name
    #[arg(long)]
    name: Option<String>,
    /// Use a sandbox that exists
    #[arg(long, value_name = "ID", conflicts_with_all = ["name", "template", "no_internet"])]
    sandbox: Option<String>,
    #[command(flatten)]
    local: L,
}

impl<L: LocalDaemon> Mcp<L> {
    pub fn run(self) -> Result<()> {
        let tokio = tokio::runtime::Runtime::new()?;
        let served = tokio.block_on(self.serve());
        // A read of stdin can't be cancelled.
        tokio.shutdown_background();
        served
    }

    async fn serve(self) -> Result<()> {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let stop = async {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
        };
        if let Some(address) = self.http {
            let client = daemon::find_keyless(&self.local)?;
            return mcp::serve_http(client, self.settings, address, self.allow_origin, stop).await;
        }
        let client = daemon::find(&self.local)?;
        let selection = match (self.sandbox, self.name) {
            (Some(id), _) => mcp::Selection::Given(client.guest(&id).await?.id),
            (None, Some(name)) => mcp::Selection::Named(name),
            (None, None) => mcp::Selection::Temporary(uuid::Uuid::new_v4().simple().to_string()),
        };
        mcp::serve_stdio(client, self.settings, selection, stop).await
    }
}
