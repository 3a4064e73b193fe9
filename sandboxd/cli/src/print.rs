//! What commands print. Users' and guests' text must not steer the terminal.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write, stderr, stdout};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use jiff::Timestamp;
use serde::Serialize;
use tabwriter::TabWriter;

pub fn line(text: &str) -> Result<()> {
    Ok(writeln!(stdout(), "{text}")?)
}

/// Keeps its lines and its tabs, and spells out other control characters.
pub fn text(text: &str) -> Result<()> {
    text.lines().try_for_each(|it| line(&it.split('\t').map(inert).collect::<Vec<_>>().join("\t")))
}

pub fn json(value: &impl Serialize) -> Result<()> {
    line(&serde_json::to_string_pretty(value)?)
}

pub fn table<const N: usize>(
    head: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Result<()> {
    table_of_teams(head, rows.map(|row| (None, row)))
}

/// If any row has a team, the table has a second column for that.
pub(crate) fn table_of_teams<'a, const N: usize>(
    head: [&str; N],
    rows: impl Iterator<Item = (Option<&'a str>, [String; N])>,
) -> Result<()> {
    let (mut table, rows) = (TabWriter::new(Vec::new()), Vec::from_iter(rows));
    let has_teams = rows.iter().any(|(team, _)| team.is_some());
    for (team, row) in
        [(has_teams.then_some("TEAM"), head.map(String::from))].into_iter().chain(rows)
    {
        let mut cells = row.map(|cell| inert(&cell)).to_vec();
        cells.splice(1..1, team.map(inert));
        writeln!(table, "{}", cells.join("\t"))?;
    }
    String::from_utf8(table.into_inner()?)?.lines().try_for_each(|row| line(row.trim_end()))
}

/// In MiB or GiB, with a decimal only if it needs one.
pub fn size(bytes: u64) -> String {
    let (unit, name) = if bytes < 1 << 30 { (1 << 20, "MiB") } else { (1 << 30, "GiB") };
    format!("{} {name}", (10.0 * bytes as f64 / f64::from(unit)).round() / 10.0)
}

/// Such as `5m ago` or `in 3h`.
pub(crate) fn relative(time: Timestamp) -> String {
    let seconds = Timestamp::now().duration_until(time).as_secs();
    let units = [(86_400, 'd'), (3600, 'h'), (60, 'm')];
    let (size, unit) = units.into_iter().find(|it| seconds.abs() >= 2 * it.0).unwrap_or((1, 's'));
    let span = format!("{}{unit}", seconds.abs() / size);
    if seconds > 0 { format!("in {span}") } else { format!("{span} ago") }
}

pub(crate) fn labels(metadata: &BTreeMap<String, String>) -> String {
    let labels: Vec<_> = metadata.iter().map(|(key, value)| format!("{key}={value}")).collect();
    labels.join(",").chars().take(80).collect()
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

/// It shows only on a terminal, and goes when it is dropped.
pub fn spinner(message: String) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{spinner} {elapsed} {wide_msg}").expect("it is well formed");
    let spinner = ProgressBar::new_spinner()
        .with_style(style)
        .with_message(message)
        .with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(std::time::Duration::from_millis(100));
    spinner
}
