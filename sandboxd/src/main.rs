//! sandboxd gives every AI agent its own Linux microVM, behind the E2B API.
//!
//! This crate reads the config, and wires the other crates together for each command.

mod backup;
mod commands;
mod config;
mod daemon;
mod data_dir;
mod disk_use;
mod encryption;
mod heap;
mod helper;
mod identity;
mod logging;
mod otlp;
mod runtimes;
mod tls;

use std::process::ExitCode;

fn main() -> ExitCode {
    sandboxd_cli::main(commands::Cli::run)
}
