//! The commands that call a running daemon: those for sandboxes and templates, and the MCP server.
//!
//! They need no privilege and nothing of Linux's. The full `sandboxd` binary includes them, and
//! this crate's own binary has them alone, for machines that only use a server.

mod commands;
mod daemon;
mod dockerfile;
mod flags;
mod mcp;
pub mod print;
mod steps;
mod teams;

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;

pub use self::commands::{Command, single_thread};
pub use self::daemon::{FIX, LocalDaemon, NoLocalDaemon};
pub use self::flags::{mebibytes, seconds};

/// Parses the command line as a `Cli`, runs it, and reports any failure.
pub fn main<Cli: clap::Parser>(run: impl FnOnce(Cli) -> Result<ExitCode>) -> ExitCode {
    rustls::crypto::aws_lc_rs::default_provider().install_default().expect("it is the first");
    run(Cli::parse()).unwrap_or_else(|error| {
        // As if SIGPIPE had ended us, after `| head`.
        if error.chain().count() == 1 && print::is_broken_pipe(&error) {
            return ExitCode::from(128 + 13);
        }
        print::complain(&error);
        ExitCode::FAILURE
    })
}

/// Print a shell's script for completing these commands
#[derive(Debug, clap::Args)]
pub struct Completions {
    #[arg(ignore_case = true)]
    shell: clap_complete::Shell,
}

impl Completions {
    pub fn run<Cli: clap::CommandFactory>(self) -> Result<()> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "sandboxd", &mut script);
        Ok(std::io::stdout().write_all(&script)?)
    }
}
