//! These extractors read the three kinds of Connect call. Each one checks the access token.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, BodyDataStream};
use axum::extract::{FromRequest, Request};
use axum::http::{HeaderMap, header};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use futures_util::stream::MapErr;
use futures_util::{StreamExt, TryStreamExt};
use guest_protocol::Identity;
use serde::de::DeserializeOwned;
use tokio::time::Instant;
use tokio_util::codec::FramedRead;
use tokio_util::io::StreamReader;

use super::auth::authorize;
use super::response::StreamError;
use crate::agent::Agent;
use crate::connect::{Empty, MAX_MESSAGE_BYTES, frame, too_large};
use crate::error::{Code, Error};
use crate::users::User;

const DEFAULT_KEEPALIVE: Duration = Duration::from_secs(90);

/// An authorized call, with the options from its headers.
#[derive(Clone)]
pub struct Call {
    pub agent: Arc<Agent>,
    pub identity: Arc<Identity>,
    pub deadline: Option<Instant>,
    pub keepalive: Duration,
    pub username: Option<String>,
}

impl Call {
    fn new(agent: &Arc<Agent>, headers: &HeaderMap) -> Result<Self, Error> {
        let identity = authorize(agent, headers)?;
        let content_type = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
        if !content_type.is_some_and(|name| name.contains("json")) {
            let message = "only Connect's JSON codec is served; set Content-Type to match";
            return Err(Error::new(Code::Unimplemented, message));
        }
        let timeout = positive(headers, "connect-timeout-ms")?.map(Duration::from_millis);
        let keepalive = positive(headers, "keepalive-ping-interval")?.map(Duration::from_secs);
        Ok(Self {
            agent: agent.clone(),
            identity,
            deadline: timeout.and_then(|timeout| Instant::now().checked_add(timeout)),
            keepalive: keepalive.unwrap_or(DEFAULT_KEEPALIVE),
            username: username(headers)?,
        })
    }

    /// Looks up the user that the call acts as. Blocks while it reads the account files.
    pub fn user(&self) -> Result<User, Error> {
        User::find(self.username.as_deref(), &self.identity)
    }
}

/// Parses a numeric header. A value of zero is treated like a missing header.
fn positive(headers: &HeaderMap, name: &str) -> Result<Option<u64>, Error> {
    let Some(value) = headers.get(name) else {
        return Ok(None);
    };
    match value.to_str().ok().and_then(|text| text.parse().ok()) {
        Some(number) => Ok(Some(number).filter(|&number| number > 0)),
        None => Err(Error::invalid(format!("the {name} header must be a whole number"))),
    }
}

fn username(headers: &HeaderMap) -> Result<Option<String>, Error> {
    let value = headers.get(header::AUTHORIZATION);
    let Some(encoded) = value.and_then(|value| value.as_bytes().strip_prefix(b"Basic ")) else {
        return Ok(None);
    };
    let decoded = BASE64_STANDARD.decode(encoded).map_err(|error| {
        Error::new(
            Code::Unauthenticated,
            format!("the Authorization header is not base64: {error}"),
        )
    })?;
    Ok(String::from_utf8_lossy(&decoded).split(':').next().map(str::to_owned))
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(json)
        .map_err(|error| Error::invalid(format!("malformed request: {error}")))
}

/// A call with one request message and one reply.
pub struct Unary<T>(pub Call, pub T);

impl<T: DeserializeOwned> FromRequest<Arc<Agent>> for Unary<T> {
    type Rejection = Error;

    async fn from_request(request: Request, agent: &Arc<Agent>) -> Result<Self, Error> {
        let call = Call::new(agent, request.headers())?;
        // The other cause of failure is a lost connection, and then nobody reads the answer.
        let body = axum::body::to_bytes(request.into_body(), MAX_MESSAGE_BYTES).await;
        Ok(Self(call, parse(&body.map_err(|_| too_large())?)?))
    }
}

/// A call with one request message and a stream of replies.
pub struct ServerStream<T>(pub Call, pub T);

impl<T: DeserializeOwned + Send> FromRequest<Arc<Agent>> for ServerStream<T> {
    type Rejection = StreamError;

    async fn from_request(request: Request, agent: &Arc<Agent>) -> Result<Self, StreamError> {
        let mut stream = ClientStream::from_request(request, agent).await?;
        // Reading to the end lets the next call reuse the connection.
        match (stream.next().await?, stream.next::<Empty>().await?) {
            (Some(message), None) => Ok(Self(stream.call, message)),
            _ => Err(Error::invalid("this call takes exactly one message").into()),
        }
    }
}

type BodyReader = StreamReader<MapErr<BodyDataStream, fn(axum::Error) -> std::io::Error>, Bytes>;

/// A call with a stream of request messages.
pub struct ClientStream {
    pub call: Call,
    frames: FramedRead<BodyReader, frame::Messages>,
}

impl ClientStream {
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Error> {
        self.frames.next().await.map(|json| parse(&json?)).transpose()
    }
}

impl FromRequest<Arc<Agent>> for ClientStream {
    type Rejection = StreamError;

    async fn from_request(request: Request<Body>, agent: &Arc<Agent>) -> Result<Self, StreamError> {
        let call = Call::new(agent, request.headers())?;
        let chunks = request.into_body().into_data_stream().map_err(std::io::Error::other as _);
        let frames = FramedRead::new(StreamReader::new(chunks), frame::Messages);
        Ok(Self { call, frames })
    }
}
