//! `sandboxd` without the daemon.

use std::process::ExitCode;

use sandboxd_cli::{Command, Completions, NoLocalDaemon};

/// Use the sandboxes of the server that SANDBOXD_URL and SANDBOXD_API_KEY name
#[derive(Debug, clap::Parser)]
#[command(name = "sandboxd", version)]
enum Cli {
    #[command(flatten)]
    Client(Box<Command<NoLocalDaemon>>),
    Completions(Completions),
}

fn main() -> ExitCode {
    sandboxd_cli::main(|cli| match cli {
        Cli::Client(command) => command.run(),
        Cli::Completions(completions) => completions.run::<Cli>().map(|()| ExitCode::SUCCESS),
    })
}
