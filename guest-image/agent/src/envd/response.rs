//! Streams the replies to a Connect call. The HTTP status is always 200, and the last frame says
//! whether the call succeeded.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::future::OptionFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt};
use serde::Serialize;
use tokio::time::{sleep, sleep_until};

use super::request::Call;
use crate::connect::frame;
use crate::error::{Code, Error};

/// A stream of framed messages. It is read only as fast as the client reads.
pub struct Events {
    call: Call,
    keepalive: Bytes,
    frames: BoxStream<'static, Result<Bytes, Error>>,
}

impl Events {
    /// `keepalive` is the message to send when the stream has been quiet for long.
    pub fn new(
        call: Call,
        keepalive: &impl Serialize,
        frames: impl Stream<Item = Result<Bytes, Error>> + Send + 'static,
    ) -> Self {
        Self { call, keepalive: frame::message(keepalive), frames: frames.boxed() }
    }

    async fn next(&mut self) -> Option<Result<Bytes, Error>> {
        tokio::select! {
            // A command dies at its deadline too. The caller must hear of the timeout first.
            biased;
            Some(()) = OptionFuture::from(self.call.deadline.map(sleep_until)) => {
                Some(Err(Error::new(Code::DeadlineExceeded, "the call's timeout has passed")))
            }
            frame = self.frames.next() => frame,
            () = sleep(self.call.keepalive) => Some(Ok(self.keepalive.clone())),
        }
    }
}

impl IntoResponse for Events {
    fn into_response(self) -> Response {
        let frames = stream::unfold(Some(self), |events| async {
            let mut events = events?;
            Some(match events.next().await {
                Some(Ok(frame)) => (frame, Some(events)),
                Some(Err(error)) => (frame::end_of_stream(Some(&error)), None),
                None => (frame::end_of_stream(None), None),
            })
        });
        respond(Body::from_stream(frames.map(Ok::<_, Infallible>)))
    }
}

/// A streaming call that failed before its first message.
pub struct StreamError(Error);

impl From<Error> for StreamError {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for StreamError {
    fn into_response(self) -> Response {
        respond(frame::end_of_stream(Some(&self.0)).into())
    }
}

fn respond(body: Body) -> Response {
    ([(header::CONTENT_TYPE, guest_protocol::frame::CONTENT_TYPE)], body).into_response()
}
