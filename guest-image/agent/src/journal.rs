//! The sandbox's log: which commands ran, and how they ended. It holds none of their output.

use std::collections::VecDeque;

use guest_protocol::{JournalEntry, Level};
use parking_lot::Mutex;

const MAX_ENTRIES: usize = 1000;
const MAX_FIELD_BYTES: usize = 512;

#[derive(Default)]
pub struct Journal(Mutex<VecDeque<JournalEntry>>);

impl Journal {
    pub fn record(&self, level: Level, message: String, fields: &[(&str, &str)]) {
        let clip = |text: &str| text[..text.floor_char_boundary(MAX_FIELD_BYTES)].to_owned();
        let entry = JournalEntry {
            unix_millis: jiff::Timestamp::now().as_millisecond(),
            level,
            message,
            fields: fields.iter().map(|&(key, value)| (key.to_owned(), clip(value))).collect(),
        };
        let mut entries = self.0.lock();
        if entries.len() == MAX_ENTRIES {
            entries.pop_front();
        }
        entries.push_back(entry);
    }

    pub fn entries(&self) -> Vec<JournalEntry> {
        self.0.lock().iter().cloned().collect()
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }
}
