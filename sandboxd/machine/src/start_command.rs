//! Waits for systemd if a template has it, runs the start command, and waits until the ready
//! command succeeds.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use parking_lot::Mutex;
use sandboxd_snapshot::Recipe;
use tokio::time::{sleep, timeout};

use crate::script::{OnLine, Script, Session};

const READY_INTERVAL: Duration = Duration::from_secs(2);
/// `systemctl` fails until systemd listens. A unit that has failed doesn't fail the template.
const WAIT_FOR_SYSTEMD: &str = r#"
while [ "$(cat /proc/1/comm)" = systemd ]; do
    case $(systemctl is-system-running --wait 2>/dev/null) in running | degraded) exit 0 ;; esac
    sleep 0.5
done
exit 1"#;

pub async fn run_start_command(
    session: &Session,
    recipe: &Recipe,
    time_limit: Duration,
    on_line: OnLine<'_>,
) -> Result<()> {
    if recipe.systemd {
        let booted = timeout(time_limit, session.run(Script::as_root(WAIT_FOR_SYSTEMD), on_line));
        let late = |_| anyhow!("systemd did not boot in {time_limit:?} (builds.ready_seconds)");
        booted.await.map_err(late)?.context("systemd is missing, or has ended")?;
    }
    let (user, workdir) = (recipe.user.as_deref(), recipe.workdir.as_deref());
    // Whatever is sent to this guest may stay in the memory that its clones share.
    let env = if recipe.start.is_some() { &recipe.env } else { &BTreeMap::new() };
    let script = |text| Script { user, workdir, env, ..Script::bash(text) };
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
