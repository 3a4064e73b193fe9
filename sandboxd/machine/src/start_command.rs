//! Runs a template's start command, and waits until its ready command succeeds.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use parking_lot::Mutex;
use sandboxd_snapshot::Recipe;
use tokio::time::{sleep, timeout};

use crate::script::{OnLine, Script, Session};

const READY_INTERVAL: Duration = Duration::from_secs(2);

pub async fn run_start_command(
    session: &Session,
    recipe: &Recipe,
    time_limit: Duration,
    on_line: OnLine<'_>,
) -> Result<()> {
    let (user, workdir) = (recipe.user.as_deref(), recipe.workdir.as_deref());
    let script = |text| Script { user, workdir, ..Script::bash(text) };
    let failed =
        || format!("the start command '{}' failed", recipe.start.as_deref().unwrap_or_default());
    let running = match &recipe.start {
        Some(text) => Some(session.start(script(text)).await.with_context(failed)?),
        None => None,
    };
    let Some(ready) = &recipe.ready else {
        return Ok(());
    };
    let (output, last_failure) =
        (Mutex::new(String::new()), Mutex::new("it has not ended".to_owned()));
    let keep_asking = async {
        while let Err(error) =
            session.run(script(ready), &|line| *output.lock() = format!(": {line}")).await
        {
            *last_failure.lock() = format!("{error:#}{}", std::mem::take(&mut *output.lock()));
            sleep(READY_INTERVAL).await;
        }
    };
    tokio::select! {
        // A start command that exits with 0 may have left a daemon, so only a failure counts.
        Some(Err(error)) = async { Some(running?.finish(on_line).await) } => {
            Err(error.context(failed()))
        }
        asked = timeout(time_limit, keep_asking) => asked.map_err(|_| anyhow!(
            "the ready command '{ready}' did not succeed in {time_limit:?} \
             (builds.ready_seconds): {}",
            last_failure.lock()
        )),
    }
}
