//! Finds commands by pid or tag.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::command::Command;
use super::reaper::Reaper;
use super::wire::Selector;
use crate::error::{Code, Error};

/// How long a client can still connect to a command to learn how it ended.
const RESULT_LIFETIME: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Processes {
    pub reaper: Reaper,
    /// Oldest first.
    commands: Mutex<Vec<Arc<Command>>>,
}

impl Processes {
    pub(super) fn insert(&self, command: Arc<Command>) {
        let mut commands = self.commands.lock();
        commands.retain(|command| is_remembered(command));
        commands.push(command);
    }

    pub fn forget_ended(&self) {
        self.commands.lock().retain(|command| is_live(command));
    }

    pub fn all_live(&self) -> Vec<Arc<Command>> {
        self.commands.lock().iter().filter(|command| is_live(command)).cloned().collect()
    }

    pub fn live(&self, selector: &Selector) -> Result<Arc<Command>, Error> {
        self.newest(selector, is_live)
    }

    pub fn live_or_recent(&self, selector: &Selector) -> Result<Arc<Command>, Error> {
        self.live(selector).or_else(|_| self.newest(selector, is_remembered))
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

fn is_remembered(command: &Command) -> bool {
    command.ended_at().is_none_or(|at| at.elapsed() < RESULT_LIFETIME)
}
