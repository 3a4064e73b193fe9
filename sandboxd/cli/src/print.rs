//! What commands print. Users' and guests' text must not steer the terminal.

use std::io::{ErrorKind, Write, stderr, stdout};

use anyhow::Result;
use serde::Serialize;
use tabwriter::TabWriter;

pub fn line(text: &str) -> Result<()> {
    Ok(writeln!(stdout(), "{text}")?)
}

pub fn json(value: &impl Serialize) -> Result<()> {
    line(&serde_json::to_string_pretty(value)?)
}

pub fn table<const N: usize>(
    head: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Result<()> {
    let mut table = TabWriter::new(Vec::new());
    for row in [head.map(String::from)].into_iter().chain(rows) {
        writeln!(table, "{}", row.map(|cell| inert(&cell)).join("\t"))?;
    }
    String::from_utf8(table.into_inner()?)?.lines().try_for_each(|row| line(row.trim_end()))
}

/// In MiB or GiB, with a decimal only if it needs one.
pub fn size(bytes: u64) -> String {
    let (unit, name) = if bytes < 1 << 30 { (1 << 20, "MiB") } else { (1 << 30, "GiB") };
    format!("{} {name}", (10.0 * bytes as f64 / f64::from(unit)).round() / 10.0)
}

/// On one line, with its control characters spelled out.
pub fn inert(text: &str) -> String {
    let shown =
        |it: char| if it.is_control() { it.escape_default().to_string() } else { it.into() };
    text.chars().map(shown).collect()
}

pub fn complain(error: &anyhow::Error) {
    let lines: Vec<_> = format!("{error:#}").lines().map(inert).collect();
    // There is nowhere else to say it.
    let _ = writeln!(stderr(), "sandboxd: {}", lines.join("\n"));
}

pub fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<std::io::Error>().is_some_and(|it| it.kind() == ErrorKind::BrokenPipe)
}
