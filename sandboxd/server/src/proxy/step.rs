//! Tells a sandbox that keeps a history when a command, a cell or a write has ended. That must
//! happen before the client can know of the end, or its next step could spoil the checkpoint.

use std::sync::{Arc, Weak};

use axum::http::request::Parts;
use sandboxd_api::{READS_ONLY_HEADER, StepKind};
use sandboxd_events::kind;
use sandboxd_machine::Guest;
use sandboxd_sandbox::Sandbox;
use sandboxd_store::StepDetails;
use serde_json::Value;

use super::Reached;
use super::record::clip;

const MAX_DESCRIPTION_BYTES: usize = 1 << 10;

pub struct Step {
    kind: StepKind,
    description: String,
    sandbox: Arc<Sandbox>,
    guest: Weak<Guest>,
}

impl Step {
    /// None for a call that is no step.
    pub fn of(reached: &Reached, call: &str, parts: &Parts) -> Option<Self> {
        if !reached.sandbox.record().spec.history {
            return None;
        }
        let kind = match call {
            kind::COMMAND_STARTED if !parts.headers.contains_key(READS_ONLY_HEADER) => {
                StepKind::Command
            }
            kind::FILE_WRITTEN => StepKind::Write,
            kind::FILE_MOVED => StepKind::Move,
            kind::FILE_REMOVED => StepKind::Remove,
            kind::FOLDER_MADE => StepKind::Mkdir,
            kind::CODE => StepKind::Code,
            _ => return None,
        };
        Some(Self {
            kind,
            description: String::new(),
            sandbox: reached.sandbox.clone(),
            guest: Arc::downgrade(&reached.guest),
        })
    }

    /// `given` is the client's own description, and `asked` the data of the call's event.
    pub fn describe(&mut self, given: Option<&str>, asked: &Value) {
        let paths = asked["paths"].as_array().into_iter().flatten();
        let texts = [&asked["command"], &asked["code"]]
            .into_iter()
            .chain(paths)
            .chain([&asked["destination"]]);
        let separator = if self.kind == StepKind::Move { " to " } else { ", " };
        let text = Vec::from_iter(texts.filter_map(Value::as_str)).join(separator);
        self.description = clip(given.unwrap_or(&text), MAX_DESCRIPTION_BYTES);
    }

    pub fn end(self, exit_code: Option<i32>) {
        let details = StepDetails { exit_code, ..StepDetails::new(self.kind, self.description) };
        self.sandbox.note_step(details, self.guest);
    }
}
