//! The `shell` tool, which keeps its folder and variables in a file of the guest.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use sandboxd_client::{Event, Guest, Spawn};
use tokio_util::sync::CancellationToken;

use super::content::{Capture, NO_OUTPUT, clip};

const PRELUDE: &str = include_str!("../../../../sdk-python/src/sandboxd/langchain/shell_state.sh");
const FOLDER: &str = include_str!("../../../../sdk-python/src/sandboxd/langchain/shell_folder.sh");
pub const STATE_PREFIX: &str = "/var/tmp/.sandboxd-shell-";

pub fn in_shell(command: &str, limit: Duration) -> Result<Spawn> {
    let quoted = shlex::try_quote(command).context("the command holds a NUL character")?;
    let script = format!(
        r#"__state={STATE_PREFIX}$UID; eval "$__prelude"; eval {quoted}; {{ __save_state; }} 2>/dev/null"#
    );
    let (words, env) =
        (vec!["/bin/bash".into(), "-lc".into(), script], [("__prelude".into(), PRELUDE.into())]);
    let description = Some(command.chars().take(1024).collect());
    Ok(Spawn { words, env: env.into(), timeout: Some(limit), description, ..Spawn::default() })
}

pub async fn shell(
    guest: &Guest,
    command: String,
    limit: Duration,
    cancelled: &CancellationToken,
) -> Result<String> {
    let mut process = guest.spawn(in_shell(&command, limit)?).await?;
    let mut output = Capture::default();
    loop {
        let Some(event) = cancelled.run_until_cancelled(process.next()).await else {
            process.input.abandon().await;
            bail!("it was cancelled");
        };
        match event? {
            Event::Stdout(bytes) | Event::Stderr(bytes) => output.add(bytes),
            Event::End { error, .. } => {
                let ending = error.map(|error| format!("\n[{}]", clip(&error))).unwrap_or_default();
                let all = output.text().trim_end_matches('\n').to_owned() + &ending;
                return Ok(
                    if all.is_empty() { NO_OUTPUT } else { all.trim_start_matches('\n') }.into()
                );
            }
            Event::TimedOut => {
                let advice = "Give it a longer timeout, or run it as `(commands) > log 2>&1 &`.";
                return Err(
                    output.error(&format!("[Killed after {} s. {advice}]", limit.as_secs()))
                );
            }
        }
    }
}

/// A relative path starts in the shell's folder.
pub async fn resolve(guest: &Guest, path: &str) -> Result<String> {
    if path.starts_with(['/', '~']) {
        return Ok(path.into());
    }
    let words =
        vec!["/bin/bash".into(), "-lc".into(), format!("__state={STATE_PREFIX}$UID\n{FOLDER}")];
    let mut process = guest.spawn(Spawn { words, reads_only: true, ..Spawn::default() }).await?;
    let mut output = Capture::default();
    loop {
        match process.next().await? {
            Event::Stdout(bytes) => output.add(bytes),
            Event::Stderr(_) => {}
            Event::End { .. } | Event::TimedOut => break,
        }
    }
    let output = output.text();
    let (_, folder) = output.rsplit_once('\0').context("the shell did not name its folder")?;
    Ok(format!("{}/{path}", folder.trim_end_matches('/')))
}
