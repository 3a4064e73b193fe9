//! Counts the DATA frames of HTTP/2 that wait to be read. Flow control limits only their payload,
//! but even a frame of one byte can keep a whole read buffer alive.

use std::sync::Arc;

use parking_lot::Mutex;

use super::connections::{Charge, Connection};

/// The largest frame, and the size of the buffers that frames are read into.
const FRAME_BYTES: usize = 16 << 10;
/// What a client sends before its first frame.
const PREFACE_BYTES: usize = 24;
const DATA: u8 = 0;

#[derive(Clone, Debug)]
pub struct UnreadFrames(Arc<Mutex<Counts>>);

#[derive(Debug)]
struct Counts {
    memory: Charge,
    readers: usize,
}

/// Held by a request's body.
#[derive(Debug)]
pub struct FrameReader(UnreadFrames);

impl UnreadFrames {
    pub fn of(connection: &Arc<Connection>) -> Self {
        Self(Arc::new(Counts { memory: connection.charge(0), readers: 0 }.into()))
    }

    /// Returns a function that must see all that the client sends.
    pub fn counter(&self) -> impl FnMut(&[u8]) + use<> {
        let (this, mut scanner) = (self.clone(), Scanner::default());
        move |bytes| {
            let memory = &mut this.0.lock().memory;
            memory.set(memory.bytes() + scanner.count_data_frames(bytes) * FRAME_BYTES);
        }
    }

    pub(super) fn reader(&self) -> FrameReader {
        self.0.lock().readers += 1;
        FrameReader(self.clone())
    }
}

impl FrameReader {
    pub fn note_read(&self) {
        let memory = &mut self.0.0.lock().memory;
        memory.set(memory.bytes().saturating_sub(FRAME_BYTES));
    }
}

impl Drop for FrameReader {
    /// The frames of a body that is dropped go unseen, so they count until no body is left.
    fn drop(&mut self) {
        let mut counts = self.0.0.lock();
        counts.readers -= 1;
        if counts.readers == 0 {
            counts.memory.set(0);
        }
    }
}

#[derive(Debug)]
struct Scanner {
    /// How far off the next frame's header is.
    skip: usize,
    header: Vec<u8>,
}

impl Default for Scanner {
    fn default() -> Self {
        Self { skip: PREFACE_BYTES, header: Vec::new() }
    }
}

impl Scanner {
    fn count_data_frames(&mut self, mut bytes: &[u8]) -> usize {
        let mut count = 0;
        loop {
            let skipped = self.skip.min(bytes.len());
            self.skip -= skipped;
            let Some((&byte, rest)) = bytes[skipped..].split_first() else {
                return count;
            };
            self.header.push(byte);
            if let [high, middle, low, kind, _, _, _, _, _] = self.header[..] {
                self.skip = u32::from_be_bytes([0, high, middle, low]) as usize;
                count += usize::from(kind == DATA && self.skip > 0);
                self.header.clear();
            }
            bytes = rest;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_finds_the_data_frames_however_they_are_split(
            frames in vec((0..3_u8, 0..600_u16), 0..20),
            piece in 1..700_usize,
        ) {
            let mut sent = vec![0; PREFACE_BYTES];
            for &(kind, length) in &frames {
                let [middle, low] = length.to_be_bytes();
                sent.extend([0, middle, low, kind, 0, 0, 0, 0, 1]);
                sent.extend(vec![0; length.into()]);
            }
            let mut scanner = Scanner::default();
            let found: usize = sent.chunks(piece).map(|it| scanner.count_data_frames(it)).sum();
            prop_assert_eq!(found, frames.iter().filter(|it| it.0 == DATA && it.1 > 0).count());
        }
    }
}
