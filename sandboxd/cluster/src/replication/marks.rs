//! A set of artifacts that need a look, so that no pass has to look at all.

use std::collections::HashMap;

use parking_lot::Mutex;

#[derive(Debug, Default)]
pub struct Marks(Mutex<(u64, HashMap<String, u64>)>);

/// The marks as they were at one moment.
#[derive(Debug)]
pub struct Marked<'a> {
    marks: &'a Marks,
    until: u64,
    pub ids: Vec<String>,
}

impl Marks {
    pub fn add(&self, ids: impl IntoIterator<Item = String>) {
        let (count, marks) = &mut *self.0.lock();
        *count += 1;
        marks.extend(ids.into_iter().map(|id| (id, *count)));
    }

    pub fn list(&self) -> Marked<'_> {
        let (count, marks) = &*self.0.lock();
        Marked { marks: self, until: *count, ids: marks.keys().cloned().collect() }
    }
}

impl Marked<'_> {
    /// Removes these marks, but none that is `kept` or has been set again since.
    pub fn clear(self, kept: impl Fn(&String) -> bool) {
        self.marks.0.lock().1.retain(|id, count| *count > self.until || kept(id));
    }
}
