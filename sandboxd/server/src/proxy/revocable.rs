//! A reply's body that breaks off when its client's access ends.

use std::pin::Pin;
use std::task::{Context, Poll};

use axum::body::{Body, Bytes, HttpBody};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hyper::body::{Frame, SizeHint};

use crate::keys::Grant;

pub const ENDED: &str = "the API key or the link that gave this access is no longer valid";

struct Revocable {
    body: Body,
    ended: Option<BoxFuture<'static, ()>>,
}

/// `held` is dropped with the body.
pub fn revocable(body: Body, grant: Grant, held: impl Send + 'static) -> Body {
    let ended = async move {
        grant.ended().await;
        drop(held);
    };
    Body::new(Revocable { body, ended: Some(ended.boxed()) })
}

impl HttpBody for Revocable {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        if self.ended.as_mut().is_none_or(|ended| ended.poll_unpin(context).is_ready()) {
            self.ended = None;
            return Poll::Ready(Some(Err(axum::Error::new(ENDED))));
        }
        Pin::new(&mut self.body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
