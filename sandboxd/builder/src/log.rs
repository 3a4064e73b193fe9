//! What a build says, on its way to the database.

use std::collections::VecDeque;
use std::time::Duration;

use guest_protocol::Level;
use parking_lot::Mutex;
use sandboxd_store::{LogLine, Store, now};
use tokio_util::sync::CancellationToken;

const SAVE_INTERVAL: Duration = Duration::from_millis(200);
/// Of commands' output. Each line counts as at least [`LEAST_LINE_BYTES`].
const MAX_OUTPUT_BYTES: usize = 4 << 20;
const LEAST_LINE_BYTES: usize = 100;
const MAX_TITLE_BYTES: usize = 2000;
const QUOTED_LINES: usize = 20;

#[derive(Debug, Default)]
pub struct Log(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    /// As E2B's clients know it: `base`, a number or `finalize`.
    step: Option<String>,
    unsaved: Vec<LogLine>,
    count: u32,
    output_bytes: usize,
    /// The end of this step's output.
    tail: VecDeque<String>,
}

impl State {
    fn push(&mut self, level: Level, message: &str) {
        let step = self.step.clone().unwrap_or("base".into());
        self.unsaved.push(LogLine {
            number: self.count,
            at: now(),
            level: level as u8,
            step,
            message: message.into(),
        });
        self.count += 1;
    }
}

impl Log {
    pub fn begin(&self, step: impl ToString) {
        let mut state = self.0.lock();
        state.step = Some(step.to_string());
        state.tail.clear();
    }

    pub fn say(&self, message: &str) {
        self.0.lock().push(Level::Info, shortened(message));
    }

    pub fn output(&self, line: &str) {
        let mut state = self.0.lock();
        if state.tail.len() == QUOTED_LINES {
            state.tail.pop_front();
        }
        state.tail.push_back(anstream::adapter::strip_str(line).to_string());
        if state.output_bytes < MAX_OUTPUT_BYTES {
            state.output_bytes += line.len().max(LEAST_LINE_BYTES);
            state.push(Level::Info, &format!("  {line}"));
            if state.output_bytes >= MAX_OUTPUT_BYTES {
                state.push(Level::Warn, "The log is full; further output is left out");
            }
        }
    }

    /// Returns the reason, with the step's last output.
    pub fn fail(&self, error: &anyhow::Error) -> String {
        // A cause may quote a command, or a name in an image, of any length.
        let causes: Vec<_> =
            error.chain().map(|cause| shortened(&cause.to_string()).to_owned()).collect();
        let (mut state, message) = (self.0.lock(), causes.join(": "));
        state.push(Level::Error, &format!("Build failed: {message}"));
        state.tail.iter().fold(message, |reason, line| reason + "\n  " + line)
    }

    /// Returns when all that was said before `done` is saved.
    pub async fn keep_saving(&self, store: &Store, build_id: &str, done: &CancellationToken) {
        loop {
            let is_last = tokio::time::timeout(SAVE_INTERVAL, done.cancelled()).await.is_ok();
            let lines = std::mem::take(&mut self.0.lock().unsaved);
            if let Err(error) = store.add_log_lines(build_id, &lines).await {
                tracing::warn!(build = build_id, "saving a build's log: {error:#}");
            }
            if is_last {
                return;
            }
        }
    }
}

fn shortened(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TITLE_BYTES)]
}
