//! One file for each command.

mod events;
mod mcp;
mod pull;
mod quotas;
mod sandbox;
mod secret;
mod template;
mod transfer;
mod usage;
mod volume;
mod webhook;

use std::process::ExitCode;

use anyhow::Result;

use crate::daemon::LocalDaemon;

#[derive(Debug, clap::Subcommand)]
pub enum Command<L: LocalDaemon> {
    #[command(flatten)]
    Sandbox(sandbox::Verb<L>),
    /// Build, list and remove templates
    Template(template::Template<L>),
    /// Create, list, fill and remove volumes, which outlive sandboxes
    Volume(volume::Volume<L>),
    /// Store tokens that sandboxes use and never see
    Secret(secret::Secret<L>),
    /// Show who made a sandbox, what it ran, where it connected and why it ended
    Events(events::Events<L>),
    /// Have events sent to a URL
    Webhook(webhook::Webhook<L>),
    /// Show what teams have used, by the hour, day or month
    Usage(usage::Usage<L>),
    /// Show the team's quotas, and how much of each it uses
    Quotas(quotas::Quotas<L>),
    /// Serve a sandbox's tools to an MCP client
    Mcp(mcp::Mcp<L>),
}

impl<L: LocalDaemon> Command<L> {
    pub fn run(self) -> Result<ExitCode> {
        match self {
            Self::Sandbox(verb) => return verb.run(),
            Self::Template(template) => template.run()?,
            Self::Volume(volume) => volume.run()?,
            Self::Secret(secret) => secret.run()?,
            Self::Events(events) => events.run()?,
            Self::Webhook(webhook) => webhook.run()?,
            Self::Usage(usage) => usage.run()?,
            Self::Quotas(quotas) => quotas.run()?,
            Self::Mcp(mcp) => mcp.run()?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

pub fn single_thread() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}
