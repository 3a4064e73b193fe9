//! sandboxd gives every AI agent its own Linux microVM, behind the E2B API.

mod api;
mod client;
mod cluster;
mod commands;
mod config;
mod data_dir;
mod dockerfile;
mod drain;
mod heap;
mod mcp;
mod proxy;
mod server;
mod tls;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    rustls::crypto::aws_lc_rs::default_provider().install_default().expect("it is the first");
    commands::Cli::parse().run().unwrap_or_else(commands::fail)
}
