//! Detects the optional patches in `hypervisor-patches/`. Each adds its name to the features that
//! Cloud Hypervisor lists with its version.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

const PREFIX: &str = "sandboxd-";
pub const PREFAULT: &str = "prefault";

pub fn patches_of(command_line: &[PathBuf]) -> Result<Vec<String>> {
    let output =
        Command::new(&command_line[0]).args(&command_line[1..]).args(["--version", "-v"]).output();
    let text = String::from_utf8_lossy(
        &output.context("asking Cloud Hypervisor for its features")?.stdout,
    )
    .into_owned();
    Ok(text.split('"').filter_map(|word| word.strip_prefix(PREFIX)).map(str::to_owned).collect())
}
