//! Finds commands by pid or tag.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::command::Command;
use super::reaper::Reaper;
use super::wire::Selector;
use crate::error::{Code, Error};

/// A client can still connect to a command that has ended this recently, or that is one of the
/// last `REMEMBERED` to have ended.
const RESULT_LIFETIME: Duration = Duration::from_secs(30);
const REMEMBERED: usize = 64;
/// How much output is kept of all those together.
const REMEMBERED_BYTES: usize = 2 << 20;

#[derive(Default)]
pub struct Processes {
    pub reaper: Reaper,
    /// Oldest first.
    commands: Mutex<Vec<Arc<Command>>>,
}

impl Processes {
    pub(super) fn insert(&self, command: Arc<Command>) {
        let mut commands = self.commands.lock();
        let mut ended: Vec<_> =
            commands.iter().filter_map(|it| Some((it.ended_at()?, it.clone()))).collect();
        ended.sort_by_key(|(at, _)| Reverse(*at));
        let mut room = REMEMBERED_BYTES;
        for (_, command) in &ended {
            room -= command.readers.shrink_backlog(room);
        }
        if let Some((newest_forgotten, _)) = ended.get(REMEMBERED) {
            let is_old = |at: Instant| at <= *newest_forgotten && at.elapsed() > RESULT_LIFETIME;
            commands.retain(|it| it.has_processes() || !it.ended_at().is_some_and(is_old));
        }
        commands.push(command);
    }

    pub fn forget_ended(&self) {
        self.commands.lock().retain(|command| command.has_processes());
    }

    pub fn all_live(&self) -> Vec<Arc<Command>> {
        self.commands.lock().iter().filter(|command| is_live(command)).cloned().collect()
    }

    pub fn live(&self, selector: &Selector) -> Result<Arc<Command>, Error> {
        self.newest(selector, is_live)
    }

    pub fn live_or_recent(&self, selector: &Selector) -> Result<Arc<Command>, Error> {
        self.live(selector).or_else(|_| self.newest(selector, |_| true))
    }

    /// Also finds a command that has ended, if children that it left still hold its output.
    pub fn with_processes(&self, selector: &Selector) -> Result<Arc<Command>, Error> {
        self.live(selector).or_else(|_| self.newest(selector, Command::has_processes))
    }

    fn newest(
        &self,
        selector: &Selector,
        fits: fn(&Command) -> bool,
    ) -> Result<Arc<Command>, Error> {
        let commands = self.commands.lock();
        let found = commands.iter().rfind(|command| {
            fits(command)
                && match selector {
                    Selector::Pid(pid) => command.pid == *pid,
                    Selector::Tag(tag) => command.tag.as_ref() == Some(tag),
                }
        });
        found.cloned().ok_or_else(|| {
            let message = match selector {
                Selector::Pid(pid) => format!("process with pid {pid} not found"),
                Selector::Tag(tag) => format!("process with tag '{tag}' not found"),
            };
            Error::new(Code::NotFound, message)
        })
    }
}

fn is_live(command: &Command) -> bool {
    command.ended_at().is_none()
}
