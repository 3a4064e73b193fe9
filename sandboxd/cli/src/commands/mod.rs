//! One file for each command.

mod mcp;
mod pull;
mod quotas;
mod sandbox;
mod template;
mod transfer;
mod volume;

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
            Self::Quotas(quotas) => quotas.run()?,
            Self::Mcp(mcp) => mcp.run()?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

pub fn single_thread() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}
