//! What the two ends say over TCP. A message is JSON, with its length in two bytes before it.

use std::io;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::wire::{Dial, Opening, Request};

/// Where the guest's end listens.
pub const PORT: u16 = 9223;

/// The first message on each connection.
#[derive(Debug, Serialize, Deserialize)]
pub enum Purpose {
    /// Gets a `Reply` once the clone is ready, and then each line of the service's log. The guest
    /// closes it when the browser has ended.
    Control,
    /// Gets `()` if the session has begun. The guest then sends [`WantedSocket`]s, and the host
    /// [`Refusal`]s, until either ends the session.
    Session { session: u64, opening: Opening },
    /// Gets a `Reply`. If the request has a client's socket, the connection then stands for that.
    Request { session: u64, request: Request },
    /// The connection stands for a socket that the guest has wanted.
    Socket { session: u64, number: u64 },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct WantedSocket {
    pub number: u64,
    pub dial: Dial,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Refusal {
    pub number: u64,
    pub why: String,
}

pub async fn send(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &(impl Serialize + Sync),
) -> io::Result<()> {
    let json = serde_json::to_vec(message)?;
    let length = u16::try_from(json.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), &json[..]].concat()).await
}

/// It reads nothing beyond the message. If it is cancelled, the stream is of no further use.
pub async fn receive<T: DeserializeOwned>(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    let mut json = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut json).await?;
    Ok(serde_json::from_slice(&json)?)
}

/// Says whether closing it sends a reset, so that a transfer that is cut short can't look complete.
pub fn set_reset_on_close(stream: &TcpStream, resets: bool) -> io::Result<()> {
    Ok(rustix::net::sockopt::set_socket_linger(stream, resets.then_some(Duration::ZERO))?)
}
