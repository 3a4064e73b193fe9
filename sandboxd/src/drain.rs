//! Reads what is left of a request's body before it is answered. Otherwise its connection would be
//! closed, under a client that is still sending or that has its next request under way.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use axum::body::Body;
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;

const PATIENCE: Duration = Duration::from_secs(5);

pub async fn drain(mut body: Body) {
    let read = async { while let Some(Ok(_)) = body.frame().await {} };
    let _ = tokio::time::timeout(PATIENCE, read).await;
}

/// The body twice: for a handler, and for whatever that one leaves unread.
pub fn share(body: Body) -> [Body; 2] {
    let chunks = Arc::new(Mutex::new(StreamExt::fuse(body.into_data_stream())));
    [chunks.clone(), chunks].map(|chunks| {
        Body::from_stream(stream::poll_fn(move |context| {
            chunks.lock().unwrap_or_else(PoisonError::into_inner).poll_next_unpin(context)
        }))
    })
}
