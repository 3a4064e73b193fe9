//! A sandbox's history, and the searches that run commands in its forks.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use reqwest::{Method, StatusCode};
use sandboxd_api::{Diff, DiffRequest, Fork, ForkOutcome, History, NewSnapshot, Revision, Step};

use crate::client::{Client, send};
use crate::error::{Error, Result};
use crate::guest::Guest;
use crate::process::{Event, Spawn};

/// How long a fork outlasts its command's timeout, if nobody removes it.
const SPARE_SECONDS: u32 = 300;
/// As from a shell.
const NOT_STARTED: u8 = 127;
const MAX_OUTPUT_BYTES: usize = 64 << 10;

/// How a command ended in a fork.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// None if its timeout passed.
    pub code: Option<u8>,
    /// The end of its stdout and its stderr, together.
    pub output: String,
}

#[derive(Debug)]
pub struct Attempt {
    /// The id of the fork, which still runs.
    pub sandbox: String,
    pub outcome: Outcome,
}

#[derive(Debug)]
pub struct Bisection {
    pub last_good: Step,
    /// The next step that has a checkpoint, and how the command failed there.
    pub first_bad: Step,
    pub outcome: Outcome,
}

impl Client {
    pub async fn history(&self, id: &str) -> Result<History> {
        self.get(&["sandboxd", "v1", "sandboxes", id, "history"], &()).await
    }

    pub async fn start_history(&self, id: &str) -> Result<()> {
        send(self.request(Method::PUT, &["sandboxd", "v1", "sandboxes", id, "history"])).await
    }

    pub async fn delete_history(&self, id: &str) -> Result<()> {
        self.delete(&["sandboxd", "v1", "sandboxes", id, "history"]).await
    }

    pub async fn diff(&self, id: &str, request: &DiffRequest) -> Result<Diff> {
        self.post(&["sandboxd", "v1", "sandboxes", id, "diff"], request).await
    }

    /// Gives the sandbox `id` the processes and the files of `other`, which runs on.
    pub async fn adopt(&self, id: &str, other: &str) -> Result<()> {
        let name = format!("adopted-from-{other}:{id}");
        let new = NewSnapshot {
            name: Some(name.clone()),
            ttl_seconds: Some(3600),
            ..NewSnapshot::default()
        };
        self.snapshot(other, &new).await?;
        let adopted = self.roll_back(id, Revision::Snapshot(name.clone())).await;
        // Otherwise it expires.
        let _ = self.delete_template(&name).await;
        adopted.map(drop)
    }
}

/// The forks of a search. They are killed in the background if this is dropped, as by a caller that
/// gives up. One that can't be killed ends at its timeout.
#[derive(Debug)]
pub struct Forks {
    client: Client,
    ids: Vec<String>,
}

impl Forks {
    pub async fn kill(mut self) {
        join_all(self.ids.iter().map(|id| self.client.kill(id))).await;
        self.ids.clear();
    }

    pub fn keep(mut self) {
        self.ids.clear();
    }
}

impl Drop for Forks {
    fn drop(&mut self) {
        for id in self.ids.drain(..) {
            let client = self.client.clone();
            tokio::spawn(async move { client.kill(&id).await });
        }
    }
}

impl Guest {
    /// Runs each command in a fork of its own, all at once. Each must have a timeout.
    pub async fn try_each(
        &self,
        commands: &[Spawn],
        step: Option<u32>,
    ) -> Result<(Vec<Attempt>, Forks)> {
        let longest = commands.iter().filter_map(|it| it.timeout).max().unwrap_or_default();
        let fork = Fork {
            count: Some(commands.len().try_into().unwrap_or(u32::MAX)),
            timeout: Some(
                SPARE_SECONDS.saturating_add(longest.as_secs().try_into().unwrap_or(u32::MAX)),
            ),
            step,
            history: Some(false),
            temporary: Some(true),
            ..Fork::default()
        };
        let (mut forks, mut failure) = (Vec::new(), None);
        for outcome in self.client.fork(&self.id, &fork).await? {
            match outcome {
                ForkOutcome::Sandbox(it) => forks.push(
                    Guest::new(&self.client, it.identity, it.access).as_user(self.user.as_deref()),
                ),
                ForkOutcome::Error(error) => {
                    failure = Some(Error::CommandFailed(format!(
                        "a fork did not start: {}",
                        error.message
                    )))
                }
            }
        }
        let ids = forks.iter().map(|it| it.id.clone()).collect();
        let owned = Forks { client: self.client.clone(), ids };
        let attempts = match failure {
            Some(failure) => Err(failure),
            None => {
                let running = Vec::from_iter(
                    forks.iter().zip(commands).map(|(fork, command)| fork.attempt(command)),
                );
                join_all(running).await.into_iter().collect()
            }
        };
        match attempts {
            Ok(attempts) => Ok((attempts, owned)),
            Err(error) => {
                owned.kill().await;
                Err(error)
            }
        }
    }

    async fn attempt(&self, command: &Spawn) -> Result<Attempt> {
        let (mut process, mut output) = (self.spawn(command.clone()).await?, Vec::new());
        let code = loop {
            match process.next().await? {
                Event::Stdout(bytes) | Event::Stderr(bytes) => {
                    output.extend(bytes);
                    output.drain(..output.len().saturating_sub(MAX_OUTPUT_BYTES));
                }
                Event::End { code, .. } => break Some(code),
                Event::TimedOut => break None,
            }
        };
        let outcome = Outcome { code, output: String::from_utf8_lossy(&output).into() };
        Ok(Attempt { sandbox: self.id.clone(), outcome })
    }

    /// Finds the step after which the command began to fail. None if it passes after the last one.
    pub async fn bisect(&self, command: &Spawn) -> Result<Option<Bisection>> {
        let mut steps = self.client.history(&self.id).await?.steps;
        steps.retain(|step| step.has_checkpoint && !step.undone);
        steps.reverse();
        if steps.is_empty() {
            return Err(Error::Invalid(format!("sandbox {} has no history to search", self.id)));
        }
        let mut outcomes = BTreeMap::new();
        while let Some(age) = next_to_try(steps.len(), &outcomes) {
            outcomes.insert(age, self.try_after(steps[age].number, command).await?);
        }
        match newest_good(&outcomes) {
            Some(0) => Ok(None),
            Some(age) => Ok(Some(Bisection {
                last_good: steps[age].clone(),
                first_bad: steps[age - 1].clone(),
                outcome: outcomes[&(age - 1)].clone(),
            })),
            None => Err(Error::CommandFailed(format!(
                "the command fails after every step that has a checkpoint; after the last it said: {}",
                outcomes[&0].output.trim_end().lines().next_back().unwrap_or("nothing")
            ))),
        }
    }

    async fn try_after(&self, step: u32, command: &Spawn) -> Result<Outcome> {
        let (mut attempts, forks) =
            match self.try_each(std::slice::from_ref(command), Some(step)).await {
                // Its folder, its user or its program is missing at that step.
                Err(error) if error.is(StatusCode::BAD_REQUEST) => {
                    return Ok(Outcome { code: Some(NOT_STARTED), output: error.to_string() });
                }
                tried => tried?,
            };
        forks.kill().await;
        Ok(attempts.pop().ok_or_else(|| Error::Malformed("no fork was made".into()))?.outcome)
    }
}

fn newest_good(outcomes: &BTreeMap<usize, Outcome>) -> Option<usize> {
    outcomes.iter().find(|(_, outcome)| outcome.code == Some(0)).map(|(age, _)| *age)
}

/// Steps are counted back from the newest. The search starts there, since the first steps often
/// fail too, for lack of the project's files.
fn next_to_try(count: usize, outcomes: &BTreeMap<usize, Outcome>) -> Option<usize> {
    match newest_good(outcomes) {
        Some(good) => {
            let bad = *outcomes.range(..good).next_back()?.0;
            (good - bad > 1).then_some(bad.midpoint(good))
        }
        None => {
            let strides = (0..).map(|power| (1 << power) - 1).take_while(|&age| age < count);
            strides.chain(0..count).find(|age| !outcomes.contains_key(age))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_search_finds_the_newest_of_any_run_of_good_steps() {
        for count in 1..40 {
            for (first, last) in
                (0..count).flat_map(|first| (first..count).map(move |last| (first, last)))
            {
                let mut outcomes = BTreeMap::new();
                while let Some(age) = next_to_try(count, &outcomes) {
                    let code = Some((!(first..=last).contains(&age)).into());
                    assert!(
                        outcomes.insert(age, Outcome { code, output: String::new() }).is_none()
                    );
                }
                assert_eq!(newest_good(&outcomes), Some(first));
                assert!(first == 0 || outcomes.contains_key(&(first - 1)));
                assert!(
                    last < 2 * first + 1 || outcomes.len() <= 2 * (first + 1).ilog2() as usize + 2
                );
            }
        }
    }
}
