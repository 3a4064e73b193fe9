//! sandboxd gives every AI agent its own Linux microVM, behind the E2B API.

mod api;
mod commands;
mod config;
mod data_dir;
mod drain;
mod proxy;
mod server;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    commands::Cli::parse().run().unwrap_or_else(|error| {
        eprintln!("sandboxd: {error:#}");
        ExitCode::FAILURE
    })
}
