//! Keeps the end of a command's output, for a client that connects later or connects again.
//!
//! An offset counts the bytes of all the command's streams, in the order in which clients get them.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::wire::Stream;

const MAX_BYTES: usize = 1 << 20;
/// Once all backlogs together have this much, each that grows keeps only `SHORT_BYTES`.
const MAX_TOTAL_BYTES: usize = 8 << 20;
const SHORT_BYTES: usize = 64 << 10;
/// Small writes to one stream are joined, up to this size.
const CHUNK_BYTES: usize = 16 << 10;
/// What a chunk costs beside its bytes.
const CHUNK_OVERHEAD: usize = 64;

static TOTAL_BYTES: AtomicUsize = AtomicUsize::new(0);

#[derive(Default)]
pub struct Backlog {
    chunks: VecDeque<(Stream, Vec<u8>)>,
    /// The offset of the first byte that is kept.
    start: u64,
    cost: usize,
}

impl Backlog {
    pub fn push(&mut self, stream: Stream, bytes: &[u8]) {
        let mut cost = bytes.len();
        match self.chunks.back_mut() {
            Some((last, chunk)) if *last == stream && chunk.len() + bytes.len() <= CHUNK_BYTES => {
                chunk.extend(bytes);
            }
            _ => {
                self.chunks.push_back((stream, bytes.to_vec()));
                cost += CHUNK_OVERHEAD;
            }
        }
        self.cost += cost;
        let is_crowded = TOTAL_BYTES.fetch_add(cost, Ordering::Relaxed) > MAX_TOTAL_BYTES;
        self.shrink_to(if is_crowded { SHORT_BYTES } else { MAX_BYTES });
    }

    /// Drops the oldest output, until the rest takes at most `bytes` of memory.
    pub fn shrink_to(&mut self, bytes: usize) {
        while self.cost > bytes
            && let Some((_, chunk)) = self.chunks.pop_front()
        {
            self.start += chunk.len() as u64;
            self.cost -= chunk.len() + CHUNK_OVERHEAD;
            TOTAL_BYTES.fetch_sub(chunk.len() + CHUNK_OVERHEAD, Ordering::Relaxed);
        }
    }

    pub fn bytes(&self) -> usize {
        self.cost
    }

    /// Returns what is kept from `offset` on, and the offset at which that really begins.
    pub fn since(&self, offset: u64) -> (u64, Vec<(Stream, &[u8])>) {
        let (mut begin, mut kept) = (self.start, Vec::new());
        for (stream, chunk) in &self.chunks {
            let seen = usize::try_from(offset.saturating_sub(begin)).unwrap_or(usize::MAX);
            let (seen, unseen) = chunk.split_at(seen.min(chunk.len()));
            begin += seen.len() as u64;
            kept.extend((!unseen.is_empty()).then_some((*stream, unseen)));
        }
        (begin, kept)
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(sandboxd_fuzz::config(256))]

        #[test]
        fn what_is_replayed_is_the_end_of_what_was_written(
            writes in vec((any::<bool>(), vec(any::<u8>(), 1..300)), 0..30),
            room in 0..6000_usize,
            offset in 0..6000_usize,
        ) {
            let (mut backlog, mut all) = (Backlog::default(), Vec::new());
            for (is_stdout, bytes) in writes {
                let stream = if is_stdout { Stream::Stdout } else { Stream::Stderr };
                backlog.push(stream, &bytes);
                all.extend(bytes.into_iter().map(|byte| (stream, byte)));
            }
            let is_whole = backlog.bytes() <= room;
            backlog.shrink_to(room);
            prop_assert!(backlog.bytes() <= room);

            let (begin, kept) = backlog.since(offset as u64);
            let begin = usize::try_from(begin).expect("it is small");
            let replayed: Vec<_> = kept
                .into_iter()
                .flat_map(|(stream, bytes)| bytes.iter().map(move |byte| (stream, *byte)))
                .collect();
            prop_assert_eq!(&replayed[..], &all[begin..]);
            let asked = offset.min(all.len());
            prop_assert!(begin == asked || (begin > asked && !is_whole));
        }
    }
}
