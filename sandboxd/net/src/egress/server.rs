//! The egress process's main loop.
//!
//! The daemon sends one message for each sandbox, with its rules, a dedicated channel and its three
//! sockets. New rules arrive over that channel and are acknowledged once they are in force. The
//! guest's connections to its browser go back to the daemon over it. When the channel closes, so do
//! the sandbox's sockets and connections.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use tokio::net::{TcpListener, UdpSocket};
use tokio::sync::mpsc;

use super::dns::Resolver;
use super::fence::Fence;
use super::gate::{Gate, Host};
use super::{MAX_CALLERS, Notice, Rules, Settings, tcp, udp};
use crate::channel::Channel;

/// Serves the daemon at the other end of `socket`, until it goes away.
pub async fn serve(socket: OwnedFd) -> io::Result<()> {
    let daemon = Channel::new(socket)?;
    let (settings, _): (Settings, _) = daemon.receive().await?;
    let host = Arc::new(Host {
        fence: Fence::new(&settings)?,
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
            tokio::spawn(serve_sandbox(host.clone(), rules, fds));
        }
    }
}

async fn serve_sandbox(
    host: Arc<Host>,
    rules: Rules,
    [channel, listener, datagrams, raw]: [OwnedFd; 4],
) -> io::Result<()> {
    let (callers, mut waiting) = mpsc::channel(MAX_CALLERS);
    let gate = Arc::new(Gate::new(host, rules, callers));
    let channel = Channel::new(channel)?;
    let listener = TcpListener::from_std(listener.into())?;
    let datagrams = UdpSocket::from_std(datagrams.into())?;
    let updates = async {
        loop {
            let (rules, _): (Rules, _) = channel.receive().await?;
            gate.rules.send_replace(rules);
            channel.send(&Notice::RulesInForce, &[]).await?;
        }
    };
    let calls = async {
        while let Some(caller) = waiting.recv().await {
            // If this fails, the guest sees its connection close.
            let _ = channel.send(&Notice::Caller, &[caller.as_fd()]).await;
        }
    };
    tokio::select! {
        closed = updates => closed,
        () = calls => Ok(()),
        () = tcp::accept(gate.clone(), listener) => Ok(()),
        () = udp::receive(gate.clone(), datagrams, raw) => Ok(()),
    }
}
