//! Ends an RPC stream that its guest has cut off with an error frame, which says why. A connection
//! that just breaks would tell the client nothing.

use std::sync::Arc;

use axum::body::Body;
use futures_util::{StreamExt, stream};
use guest_protocol::frame;
use sandboxd_machine::Guest;
use sandboxd_sandbox::{Registry, Sandbox};
use serde_json::json;

use super::AGENT_DEATH_GRACE;

/// A frame that starts or ends a command is no longer than this.
const MAX_SHORT_BYTES: usize = 512;

/// Follows the frames of a stream, and holds only one that is short.
#[derive(Debug, Default)]
pub struct Position {
    header: Vec<u8>,
    unread: usize,
    short: Option<Vec<u8>>,
}

impl Position {
    /// Calls `on_short` with the content of each short frame that these bytes complete.
    pub fn advance(&mut self, mut bytes: &[u8], mut on_short: impl FnMut(&[u8])) {
        loop {
            let (content, rest) = bytes.split_at(self.unread.min(bytes.len()));
            (self.unread, bytes) = (self.unread - content.len(), rest);
            self.short.iter_mut().for_each(|short| short.extend(content));
            if let Some(short) = self.short.take_if(|_| self.unread == 0) {
                on_short(&short);
            }
            let Some(&byte) = bytes.split_off_first() else {
                return;
            };
            self.header.push(byte);
            if let Some((_, length)) = frame::header(&self.header) {
                (self.unread, self.short) = (length, (length <= MAX_SHORT_BYTES).then(Vec::new));
                self.header.clear();
            }
        }
    }

    fn is_between_frames(&self) -> bool {
        self.header.is_empty() && self.unread == 0
    }
}

/// Holding `sandbox` keeps it in the registry if it is paused, which tells a pause from an end.
pub fn explain_breaks(
    body: Body,
    sandboxes: Arc<Registry>,
    sandbox: Arc<Sandbox>,
    guest: Arc<Guest>,
) -> Body {
    let start = (body.into_data_stream(), Position::default(), (sandboxes, sandbox, guest));
    Body::from_stream(stream::unfold(Some(start), async |state| {
        let (mut chunks, mut position, source) = state?;
        match chunks.next().await? {
            Ok(chunk) => {
                position.advance(&chunk, |_| {});
                Some((Ok(chunk), Some((chunks, position, source))))
            }
            Err(_) if position.is_between_frames() => {
                Some((Ok(last_frame(&source.0, &source.1, &source.2).await.into()), None))
            }
            Err(error) => Some((Err(error), None)),
        }
    }))
}

async fn last_frame(sandboxes: &Registry, sandbox: &Sandbox, guest: &Guest) -> Vec<u8> {
    let id = &sandbox.record().id;
    let message =
        match (guest.ends_within(AGENT_DEATH_GRACE).await, sandboxes.find(id), guest.loss()) {
            (false, ..) => format!("the connection to sandbox {id} broke before the stream ended"),
            (true, None, _) => format!(
                "the sandbox was killed or reached its end of life; {}",
                sandboxes.explain_missing(None, id).await
            ),
            (true, Some(_), Some(loss)) => loss.into(),
            (true, Some(_), None) => format!(
                "sandbox {id} was paused or rolled back, which ends a command's stream; an SDK can \
             connect to it again by its pid"
            ),
        };
    let json = json!({"error": {"code": "unavailable", "message": message}}).to_string();
    frame::encode(frame::END_OF_STREAM, json.as_bytes())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_edges_of_frames_are_found_in_any_chunking(
            lengths in prop::collection::vec(0..20_u8, 0..9),
            size in 1..30_usize,
        ) {
            let (mut wire, mut edges) = (Vec::new(), Vec::new());
            for &length in &lengths {
                wire.extend([0, 0, 0, 0, length].into_iter().chain(0..length));
                edges.push(wire.len());
            }
            let (mut position, mut passed, mut contents) = (Position::default(), 0, Vec::new());
            for chunk in wire.chunks(size) {
                position.advance(chunk, |content| contents.push(content.to_vec()));
                passed += chunk.len();
                prop_assert_eq!(position.is_between_frames(), edges.contains(&passed));
            }
            prop_assert!(contents.into_iter().eq(lengths.into_iter().map(|it| Vec::from_iter(0..it))));
        }
    }
}
