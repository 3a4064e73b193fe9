//! Asks a hypervisor or CRIU for its version.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

/// The first number that the program prints for `--version`.
pub(crate) fn version_of(command_line: &[PathBuf]) -> Result<String> {
    let doing = || format!("asking {} for its version", command_line[0].display());
    let output = Command::new(&command_line[0]).args(&command_line[1..]).arg("--version").output();
    let text = String::from_utf8_lossy(&output.with_context(doing)?.stdout).into_owned();
    let mut words = text.split_whitespace().map(|word| word.trim_start_matches('v'));
    words
        .find(|word| word.starts_with(|c: char| c.is_ascii_digit()))
        .map(str::to_owned)
        .with_context(doing)
}
