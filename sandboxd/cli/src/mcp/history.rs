//! The tools of `tools.json` that use a sandbox's history and its forks.

use std::time::Duration;

use anyhow::{Result, ensure};
use sandboxd_api::{Diff, DiffRequest, Revision};
use sandboxd_client::Guest;

use super::content::{MAX_TEXT_BYTES, clip};
use super::shell::{STATE_PREFIX, in_shell};
use crate::steps::{action, change_line, ending, notes, verdict};

/// These are offered only with `--history`.
pub const TOOLS: [&str; 5] = ["history", "go_to_step", "diff", "bisect", "try_each"];
const TRUNCATED: &str = "[Some files are left out. Give a narrower path.]\n";
const MAX_ALTERNATIVES: usize = 8;

pub async fn history(guest: &Guest, count: usize) -> Result<String> {
    let steps = guest.client.history(&guest.id).await?.steps;
    ensure!(!steps.is_empty(), "this sandbox keeps no history");
    let lines = steps[steps.len().saturating_sub(count)..].iter().map(|step| {
        let line = format!("{}: {}", step.number, action(step, 200));
        Some(notes(step))
            .filter(|it| !it.is_empty())
            .map_or(line.clone(), |it| format!("{line} [{it}]"))
    });
    Ok(clip(&lines.collect::<Vec<_>>().join("\n")))
}

pub async fn diff(guest: &Guest, from: u32, to: i64, path: String) -> Result<String> {
    let to = (to >= 0).then(|| to.try_into().map(Revision::Step)).transpose()?;
    let request =
        DiffRequest { from: Some(Revision::Step(from)), to, path: Some(path), patches: None };
    let Diff { mut changes, truncated } = guest.client.diff(&guest.id, &request).await?;
    changes.retain(|it| !it.path.starts_with(STATE_PREFIX));
    let lines = changes.iter().map(|it| it.patch.clone().unwrap_or_else(|| change_line(it) + "\n"));
    let parts = Vec::from_iter(truncated.then(|| TRUNCATED.into()).into_iter().chain(lines));
    Ok(if parts.is_empty() { "[No file differs.]".into() } else { clip(&parts.concat()) })
}

pub async fn bisect(guest: &Guest, command: &str, limit: Duration) -> Result<String> {
    Ok(clip(verdict(guest.bisect(&in_shell(command, limit)?).await?.as_ref()).trim_end()))
}

pub async fn try_each(
    guest: &Guest,
    commands: &[String],
    adopt: bool,
    limit: Duration,
) -> Result<String> {
    ensure!(
        (1..=MAX_ALTERNATIVES).contains(&commands.len()),
        "the arguments are invalid: commands takes 1 to {MAX_ALTERNATIVES}"
    );
    let spawns = commands.iter().map(|it| in_shell(it, limit)).collect::<Result<Vec<_>>>()?;
    let (attempts, forks) = guest.try_each(&spawns, None).await?;
    let winner = attempts.iter().position(|it| adopt && it.outcome.code == Some(0));
    let adopted = match winner {
        Some(at) => guest.client.adopt(&guest.id, &attempts[at].sandbox).await,
        None => Ok(()),
    };
    forks.kill().await;
    adopted?;
    let mut words = String::new();
    for (number, attempt) in (1..).zip(&attempts) {
        let output = attempt.outcome.output.trim_end();
        let start =
            output.ceil_char_boundary(output.len().saturating_sub(MAX_TEXT_BYTES / attempts.len()));
        words +=
            format!("[{number}: {}]\n{}", ending(&attempt.outcome), &output[start..]).trim_end();
        words += "\n";
    }
    Ok(words
        + &winner.map_or("[Your sandbox is unchanged.]".into(), |at| {
            format!("[Your sandbox now has the state of {}.]", at + 1)
        }))
}
