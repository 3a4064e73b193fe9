//! An egress process's main loop.
//!
//! The daemon sends one message for each sandbox, with its rules, a dedicated channel and its four
//! sockets. New rules arrive over that channel and are acknowledged once they are in force. The
//! guest's connections to its browser go back to the daemon over it. When the channel closes, so do
//! the sandbox's sockets and connections.

use std::io;
use std::io::ErrorKind::{ConnectionReset, UnexpectedEof};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use tokio::net::{TcpListener, UdpSocket};
use tokio::sync::mpsc;

use super::credentials::Loaded;
use super::dns::Resolver;
use super::filter::AddressFilter;
use super::report::{self, Reporter};
use super::sandbox::{SandboxState, SharedState};
use super::{MAX_BROWSER_CONNECTIONS, Notice, Order, Rules, Settings, ping, tcp, udp};
use crate::channel::Channel;

const REPORT_QUEUE: usize = 4096;

/// Serves the daemon at the other end of `socket`, until it goes away.
pub async fn serve(socket: OwnedFd) -> io::Result<()> {
    let daemon = Arc::new(Channel::new(socket)?);
    let (settings, _): (Settings, _) = daemon.receive().await?;
    let shared = Arc::new(SharedState {
        filter: AddressFilter::new(&settings)?,
        resolver: Resolver::new(&settings),
        credentials: Default::default(),
        settings,
    });
    let ((reports, mut queue), to_daemon) = (mpsc::channel(REPORT_QUEUE), daemon.clone());
    tokio::spawn(async move {
        while let Some(report) = queue.recv().await {
            let _ = to_daemon.send(&report, &[]).await;
        }
    });
    loop {
        let (order, fds) = match daemon.receive().await {
            Err(error) if [UnexpectedEof, ConnectionReset].contains(&error.kind()) => return Ok(()),
            other => other?,
        };
        // The kernel drops passed descriptors when this process is at its limit.
        match order {
            // The daemon then attaches the sandbox again.
            Order::Attach { id, rules } => {
                if let Ok(fds) = fds.try_into() {
                    let reporter = Reporter::new(id, reports.clone());
                    tokio::spawn(serve_sandbox(shared.clone(), *rules, reporter, fds));
                }
            }
            // This process must then end, or it would go on using a secret that has been revoked.
            Order::UseCredentials => {
                let mut fds = fds.into_iter();
                let file = std::fs::File::from(fds.next().ok_or(io::ErrorKind::InvalidData)?);
                let loaded = Loaded::read(file).map_err(io::Error::other)?;
                *shared.credentials.lock() = Some(loaded.into());
            }
        }
    }
}

async fn serve_sandbox(
    shared: Arc<SharedState>,
    rules: Rules,
    reporter: Reporter,
    [channel, listener, datagrams, raw, pings]: [OwnedFd; 5],
) -> io::Result<()> {
    let (browser_connections, mut waiting) = mpsc::channel(MAX_BROWSER_CONNECTIONS);
    let sandbox = Arc::new(SandboxState::new(shared, rules, reporter, browser_connections));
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
    let reports = async {
        loop {
            tokio::time::sleep(report::INTERVAL).await;
            sandbox.reporter.flush();
        }
    };
    tokio::select! {
        () = reports => Ok(()),
        closed = updates => closed,
        () = calls => Ok(()),
        () = tcp::accept(sandbox.clone(), listener) => Ok(()),
        () = udp::receive(sandbox.clone(), datagrams, raw) => Ok(()),
        () = ping::receive(sandbox.clone(), pings) => Ok(()),
    }
}
