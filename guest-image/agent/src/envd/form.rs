//! Reads a multipart form in bounded memory.
//!
//! The parser buffers every chunk that is available, with no limit. So it is given a chunk only
//! when it can't make progress without one.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt};
use multer::{Field, Multipart};
use parking_lot::Mutex;

/// How many bytes the parser may consume without yielding a part or any content.
const MAX_UNPARSED_BYTES: usize = 2 << 20;

#[derive(Default)]
struct Feed {
    is_wanted: bool,
    unparsed: usize,
}

pub struct Form<'a> {
    parts: Multipart<'a>,
    feed: Arc<Mutex<Feed>>,
}

impl<'a> Form<'a> {
    pub fn new(mut body: BoxStream<'a, io::Result<Bytes>>, boundary: String) -> Self {
        let feed = Arc::<Mutex<Feed>>::default();
        let shared = feed.clone();
        let rationed = stream::poll_fn(move |context| {
            let mut feed = shared.lock();
            if !feed.is_wanted {
                return Poll::Pending;
            }
            if feed.unparsed > MAX_UNPARSED_BYTES {
                return Poll::Ready(Some(Err(io::Error::other("no part begins in it"))));
            }
            let chunk = ready!(body.poll_next_unpin(context));
            feed.is_wanted = false;
            feed.unparsed += chunk.iter().flatten().map(Bytes::len).sum::<usize>();
            Poll::Ready(chunk)
        });
        Self { parts: Multipart::new(rationed, boundary), feed }
    }

    /// The previous part must have been read to its end.
    pub async fn next_part(&mut self) -> multer::Result<Option<Field<'a>>> {
        poll_fn(|context| drive(&self.feed, context, |context| self.parts.poll_next_field(context)))
            .await
    }

    pub fn content(
        &self,
        mut part: Field<'a>,
    ) -> impl Stream<Item = multer::Result<Bytes>> + Unpin + use<'a> {
        let feed = self.feed.clone();
        stream::poll_fn(move |context| {
            drive(&feed, context, |context| part.poll_next_unpin(context))
        })
    }
}

fn drive<T>(
    feed: &Mutex<Feed>,
    context: &mut Context,
    mut parse: impl FnMut(&mut Context) -> Poll<T>,
) -> Poll<T> {
    loop {
        if let Poll::Ready(parsed) = parse(context) {
            *feed.lock() = Feed::default();
            return Poll::Ready(parsed);
        }
        // If a chunk was wanted already, the body has none yet, and will wake us.
        if std::mem::replace(&mut feed.lock().is_wanted, true) {
            return Poll::Pending;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use futures_util::{FutureExt, TryStreamExt};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const HEAD: &[u8] = b"--EDGE\r\nContent-Disposition: form-data; name=\"file\"\r\n\r\n";

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn parts_survive_any_chunking_and_nothing_is_read_far_ahead(
            files: Vec<Vec<u8>>,
            size in 1..300_usize,
        ) {
            let mut wire: Vec<u8> =
                files.iter().flat_map(|file| [HEAD, file, b"\r\n"].concat()).collect();
            wire.extend(b"--EDGE--\r\n");
            let (fed, mut passed) = (AtomicUsize::new(0), 0);
            let body = stream::iter(wire.chunks(size)).map(|chunk| {
                fed.fetch_add(chunk.len(), Ordering::Relaxed);
                Ok(Bytes::copy_from_slice(chunk))
            });
            let mut form = Form::new(body.boxed(), "EDGE".into());
            for file in files {
                let part = form.next_part().now_or_never().unwrap().unwrap().unwrap();
                let chunks: Vec<_> =
                    form.content(part).try_collect().now_or_never().unwrap().unwrap();
                prop_assert_eq!(&chunks.concat(), &file);
                passed += HEAD.len() + file.len() + 2;
                prop_assert!(fed.load(Ordering::Relaxed) <= passed + size + 8);
            }
            prop_assert!(form.next_part().now_or_never().unwrap().unwrap().is_none());
        }
    }

    #[test]
    fn an_endless_body_with_no_boundary_is_refused() {
        let body = stream::repeat_with(|| Ok(Bytes::from(vec![0; 1 << 18])));
        assert!(
            Form::new(body.boxed(), "EDGE".into()).next_part().now_or_never().unwrap().is_err()
        );
    }
}
