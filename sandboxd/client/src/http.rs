//! Sends requests, and reads their answers within limits of size.

use futures_util::{Stream, TryStreamExt};
use reqwest::{RequestBuilder, Response, StatusCode};
use serde::de::DeserializeOwned;
use tokio_util::codec::{Decoder, FramedRead};
use tokio_util::io::StreamReader;

use crate::error::{Error, Result};

/// Parsed, JSON can take many times its size, so what a guest may send is kept small.
pub const MAX_GUEST_BYTES: usize = 1 << 20;
pub const MAX_DAEMON_BYTES: usize = 256 << 20;

/// Sends a request. Returns its answer with the body unread, unless the answer is an error.
pub async fn open(request: RequestBuilder) -> Result<Response> {
    let reply = request.send().await.map_err(Error::of_sending)?;
    let (status, origin) = (reply.status(), reply.url().origin().ascii_serialization());
    if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
        return Ok(reply);
    }
    // The guest's agent sends a message too, but its code is a word.
    #[derive(serde::Deserialize)]
    struct Failure {
        message: String,
    }
    Err(match json::<Failure>(reply, MAX_GUEST_BYTES).await {
        Ok(body) => Error::refused(status, &body.message),
        Err(_) => Error::Malformed(format!(
            "{origin} answered {status}, and not as sandboxd does; check SANDBOXD_URL"
        )),
    })
}

/// An empty body counts as null, so it can be read as `()`.
pub async fn json<T: DeserializeOwned>(reply: Response, limit: usize) -> Result<T> {
    let too_large = || Error::Malformed("the answer is too large".into());
    let body = bytes(reply, limit).await?.ok_or_else(too_large)?;
    serde_json::from_slice(if body.is_empty() { b"null" } else { &body }).map_err(|why| {
        Error::Malformed(format!("the answer is not sandboxd's; check SANDBOXD_URL: {why}"))
    })
}

/// The whole body, or None if it has more than `limit` bytes.
pub async fn bytes(reply: Response, limit: usize) -> Result<Option<Vec<u8>>> {
    let (mut chunks, mut body) = (reply.bytes_stream(), Vec::new());
    while let Some(chunk) = chunks.try_next().await.map_err(Error::io("the answer broke off"))? {
        body.extend_from_slice(&chunk);
        if body.len() > limit {
            return Ok(None);
        }
    }
    Ok(Some(body))
}

/// The body as a stream of the messages that `decoder` finds in it.
pub fn messages<D: Decoder>(
    reply: Response,
    decoder: D,
) -> impl Stream<Item = std::result::Result<D::Item, D::Error>> + Unpin + use<D> {
    let chunks = reply.bytes_stream().map_err(std::io::Error::other);
    FramedRead::new(StreamReader::new(chunks), decoder)
}
