//! The egress process's main loop.
//!
//! The daemon sends one message for each sandbox, with its rules, a dedicated channel and its four
//! sockets. New rules arrive over that channel and are acknowledged once they are in force. The
//! guest's connections to its browser go back to the daemon over it. When the channel closes, so do
//! the sandbox's sockets and connections.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use tokio::net::{TcpListener, UdpSocket};
use tokio::sync::mpsc;

use super::dns::Resolver;
use super::filter::AddressFilter;
use super::sandbox::{SandboxState, SharedState};
use super::{MAX_BROWSER_CONNECTIONS, Notice, Rules, Settings, ping, tcp, udp};
use crate::channel::Channel;

/// Serves the daemon at the other end of `socket`, until it goes away.
pub async fn serve(socket: OwnedFd) -> io::Result<()> {
    let daemon = Channel::new(socket)?;
    let (settings, _): (Settings, _) = daemon.receive().await?;
    let shared = Arc::new(SharedState {
        filter: AddressFilter::new(&settings)?,
        resolver: Resolver::new(&settings),
        settings,
    });
    loop {
        let (rules, fds) = match daemon.receive().await {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
            other => other?,
        };
        // The kernel drops passed descriptors when this process is at its limit. The daemon then
        // attaches the sandbox again.
        if let Ok(fds) = fds.try_into() {
            tokio::spawn(serve_sandbox(shared.clone(), rules, fds));
        }
    }
}

async fn serve_sandbox(
    shared: Arc<SharedState>,
    rules: Rules,
    [channel, listener, datagrams, raw, pings]: [OwnedFd; 5],
) -> io::Result<()> {
    let (browser_connections, mut waiting) = mpsc::channel(MAX_BROWSER_CONNECTIONS);
    let sandbox = Arc::new(SandboxState::new(shared, rules, browser_connections));
    let channel = Channel::new(channel)?;
    let listener = TcpListener::from_std(listener.into())?;
    let datagrams = UdpSocket::from_std(datagrams.into())?;
    let pings = UdpSocket::from_std(pings.into())?;
    let updates = async {
        loop {
            let (rules, _): (Rules, _) = channel.receive().await?;
            sandbox.rules.send_replace(rules);
            channel.send(&Notice::RulesInForce, &[]).await?;
        }
    };
    let calls = async {
        while let Some(connection) = waiting.recv().await {
            // If this fails, the guest sees its connection close.
            let _ = channel.send(&Notice::BrowserConnection, &[connection.as_fd()]).await;
        }
    };
    tokio::select! {
        closed = updates => closed,
        () = calls => Ok(()),
        () = tcp::accept(sandbox.clone(), listener) => Ok(()),
        () = udp::receive(sandbox.clone(), datagrams, raw) => Ok(()),
        () = ping::receive(sandbox.clone(), pings) => Ok(()),
    }
}
