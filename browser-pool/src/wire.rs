//! What the daemon and a browser's service say to each other.
//!
//! On the service's own channel the daemon sends the settings, gets a [`Verdict`] on the start, and
//! then sends an [`Identity`] with a new channel for each seat. On that one the daemon asks
//! [`Order`]s and the service asks [`Dial`]s. A seat ends when either side closes its channel.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use sandboxd_net::channel::{self, Channel};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub type Verdict = Result<(), String>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Identity {
    pub sandbox: String,
    /// For the sandbox's files.
    pub access_token: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    /// Is answered once the saved state is in the browser.
    Open,
    /// Comes with a client's socket, which is not read unless the answer is yes.
    Serve(Caller),
    Save,
}

/// Where a client has come in.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Caller {
    Guest,
    /// With the endpoint's WebSocket URL.
    Outside(String),
}

/// Is answered with a connected socket.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Dial {
    Envd,
    Localhost(u16),
    /// The egress process, which then has to be told where to.
    Egress,
}

/// Each question carries a socket for its answer, so any number may be open. An error means that
/// the other side has gone.
pub async fn ask(
    channel: &Channel,
    question: &(impl Serialize + Sync),
    socket: Option<BorrowedFd<'_>>,
) -> io::Result<(Verdict, Option<OwnedFd>)> {
    let (ours, theirs) = channel::pair()?;
    let fds: Vec<_> = [theirs.as_fd()].into_iter().chain(socket).collect();
    channel.send(question, &fds).await?;
    drop(theirs);
    let (verdict, mut fds) = Channel::new(ours)?.receive().await?;
    Ok((verdict, fds.pop()))
}

pub async fn next<T: DeserializeOwned>(
    channel: &Channel,
) -> io::Result<(T, Asker, Option<OwnedFd>)> {
    let (question, fds) = channel.receive().await?;
    let mut fds = fds.into_iter();
    Ok((question, Asker(fds.next().ok_or(io::ErrorKind::InvalidData)?), fds.next()))
}

pub struct Asker(OwnedFd);

impl Asker {
    pub fn answer(self, outcome: anyhow::Result<Option<OwnedFd>>) {
        let verdict: Verdict = outcome
            .as_ref()
            .map(drop)
            .map_err(|error| format!("{error:#}").chars().take(2000).collect());
        let fds: Vec<_> = outcome.iter().flatten().map(AsFd::as_fd).collect();
        // It may have given up.
        let _ = channel::send(&self.0, &verdict, &fds);
    }
}
