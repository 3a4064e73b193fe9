//! Hands a command's output to the clients that read it.

use std::sync::{Arc, Weak};

use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_util::sync::CancellationToken;

use super::backlog::Backlog;
use super::wire::{End, Event, Stream};

/// How many chunks a reader may lag before the command has to wait for it.
const READER_LAG: usize = 4;

pub type Frames = BoxStream<'static, Bytes>;

#[derive(Default)]
pub struct Readers(Mutex<State>);

#[derive(Default)]
struct State {
    readers: Vec<Reader>,
    backlog: Backlog,
    /// The last frame, once the command has ended.
    end: Option<Bytes>,
    /// The credits of the client that has started the command, for as long as it reads.
    first: Option<Weak<Semaphore>>,
}

/// One client's queue of frames. A frame holds a credit until it is read, which bounds the queue.
struct Reader {
    queue: mpsc::UnboundedSender<(Bytes, Option<OwnedSemaphorePermit>)>,
    credits: Arc<Semaphore>,
}

impl Reader {
    fn push(&self, frame: Bytes, credit: Option<OwnedSemaphorePermit>) {
        // A client may hang up at any time.
        let _ = self.queue.send((frame, credit));
    }
}

impl Readers {
    /// Returns a stream that has a `start` event, what is kept from `offset` on if one is given,
    /// and then the command's events from now on.
    pub fn subscribe(&self, pid: u32, offset: Option<u64>) -> Frames {
        let (queue, mut frames) = mpsc::unbounded_channel();
        let reader = Reader { queue, credits: Semaphore::new(READER_LAG).into() };
        let mut state = self.0.lock();
        state.first.get_or_insert_with(|| Arc::downgrade(&reader.credits));
        let (offset, kept) = offset.map(|offset| state.backlog.since(offset)).unzip();
        reader.push(Event::Start { pid, offset }.frame(), None);
        for (stream, bytes) in kept.into_iter().flatten() {
            reader.push(stream.frame(bytes), None);
        }
        if let Some(end) = &state.end {
            reader.push(end.clone(), None);
        } else {
            state.readers.retain(|reader| !reader.queue.is_closed());
            state.readers.push(reader);
        }
        stream::poll_fn(move |context| frames.poll_recv(context)).map(|(frame, _)| frame).boxed()
    }

    /// Waits for the slowest reader, but not once `cutoff` is cancelled. The output that remains
    /// then is bounded, and a stalled reader must not delay the command's end.
    pub async fn broadcast(&self, stream: Stream, bytes: &[u8], cutoff: &CancellationToken) {
        let semaphores: Vec<_> = {
            let mut state = self.0.lock();
            state.readers.retain(|reader| !reader.queue.is_closed());
            state.readers.iter().map(|reader| reader.credits.clone()).collect()
        };
        let mut credits = Vec::new();
        for semaphore in semaphores {
            credits.extend(cutoff.run_until_cancelled(semaphore.acquire_owned()).await);
        }
        let mut credits: Vec<_> = credits.into_iter().flatten().collect();

        // In one step, so that every reader and the backlog have the streams in the same order.
        let mut state = self.0.lock();
        state.backlog.push(stream, bytes);
        let mut frame = None;
        for reader in &state.readers {
            let own = credits.iter().position(|it| Arc::ptr_eq(it.semaphore(), &reader.credits));
            let frame = frame.get_or_insert_with(|| stream.frame(bytes));
            reader.push(frame.clone(), own.map(|index| credits.swap_remove(index)));
        }
    }

    /// Returns whether the client that has started the command is still there.
    pub fn finish(&self, end: End) -> bool {
        let (end, mut state) = (Event::End(end).frame(), self.0.lock());
        let first = state.first.as_ref().map(Weak::as_ptr);
        let is_first =
            |it: &Reader| first == Some(Arc::as_ptr(&it.credits)) && !it.queue.is_closed();
        let is_seen = state.readers.iter().any(is_first);
        state.readers.drain(..).for_each(|reader| reader.push(end.clone(), None));
        state.end = Some(end);
        is_seen
    }

    /// Keeps at most `bytes` of the output, and returns how many are kept.
    pub fn shrink_backlog(&self, bytes: usize) -> usize {
        let backlog = &mut self.0.lock().backlog;
        backlog.shrink_to(bytes);
        backlog.bytes()
    }
}
