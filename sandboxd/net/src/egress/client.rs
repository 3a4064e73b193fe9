//! The daemon's side of the egress process.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::Command;
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Protocol, SockFilter, Socket, Type};
use tokio::process::Child;
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::{MAX_BROWSER_CONNECTIONS, Notice, Rules, Settings};
use crate::channel::{self, Channel};
use crate::namespace::{INTERCEPT, Namespace};

const REPLY_TIMEOUT: Duration = Duration::from_secs(20);

/// Starts the egress process when it is first needed, and again whenever it has died.
#[derive(Debug)]
pub struct Egress {
    settings: Settings,
    command: Mutex<(tokio::process::Command, Option<(Child, Channel)>)>,
}

impl Egress {
    /// `command` must run [`serve`](super::serve) on its standard input.
    pub fn new(command: Command, settings: Settings) -> Self {
        let mut command = tokio::process::Command::from(command);
        command.kill_on_drop(true);
        Self { settings, command: Mutex::new((command, None)) }
    }

    /// Returns the operator's address filter, for connections that the daemon itself makes on a
    /// user's behalf.
    pub fn address_filter(&self) -> io::Result<super::AddressFilter> {
        super::AddressFilter::new(&self.settings)
    }

    /// Starts the process unless it is running.
    pub async fn start(&self) -> io::Result<()> {
        self.send(None).await
    }

    /// Gives the guest in `namespace` outbound network access, for as long as the attachment lives.
    pub async fn attach(&self, namespace: &Namespace, rules: &Rules) -> io::Result<Attachment> {
        let [listener, datagrams, raw, pings] = namespace.enter(open_sockets)?;
        let (ours, theirs) = channel::pair()?;
        let fds = [theirs.as_fd(), listener.as_fd(), datagrams.as_fd(), raw.as_fd(), pings.as_fd()];
        self.send(Some((rules, &fds))).await?;
        Ok(Attachment { channel: Channel::new(ours)?, browser_connections: VecDeque::new() })
    }

    async fn send(
        &self,
        sandbox: Option<(&Rules, &[std::os::fd::BorrowedFd<'_>])>,
    ) -> io::Result<()> {
        let (command, running) = &mut *self.command.lock().await;
        if let Some((child, _)) = running
            && let Some(status) = child.try_wait()?
        {
            tracing::error!("the egress process ended ({status}); starting another");
            *running = None;
        }
        let (_, channel) = match running {
            Some(running) => running,
            None => {
                let (ours, theirs) = channel::pair()?;
                let child = command.stdin(theirs).spawn();
                command.stdin(std::process::Stdio::null());
                channel::send(&ours, &self.settings, &[])?;
                running.insert((child?, Channel::new(ours)?))
            }
        };
        let Some((rules, fds)) = sandbox else {
            return Ok(());
        };
        let sent = async { timeout(REPLY_TIMEOUT, channel.send(rules, fds)).await? }.await;
        sent.inspect_err(|_| *running = None)
    }
}

#[derive(Debug)]
pub struct Attachment {
    channel: Channel,
    /// Connections to the browser that arrived during an update.
    browser_connections: VecDeque<OwnedFd>,
}

impl Attachment {
    /// Returns once the rules are in force, for open connections too. After an error, the
    /// attachment must be dropped.
    pub async fn update(&mut self, rules: &Rules) -> io::Result<()> {
        let exchange = async {
            self.channel.send(rules, &[]).await?;
            while let (Notice::BrowserConnection, sockets) = self.channel.receive().await? {
                self.browser_connections.extend(sockets);
                self.browser_connections.truncate(MAX_BROWSER_CONNECTIONS);
            }
            Ok(())
        };
        timeout(REPLY_TIMEOUT, exchange).await?
    }

    /// Waits for the guest's next connection to its browser. Returns `None` if the egress process
    /// has died; the guest then has no outbound access until it is attached again.
    pub async fn next_browser_connection(&mut self) -> Option<OwnedFd> {
        while self.browser_connections.is_empty() {
            self.browser_connections.extend(self.channel.receive::<Notice>().await.ok()?.1);
        }
        self.browser_connections.pop_front()
    }
}

/// Opens the TCP listener, the socket that receives UDP, the raw socket that sends UDP replies, and
/// the raw socket for pings.
fn open_sockets() -> io::Result<[Socket; 4]> {
    let open = |kind: Type, protocol| {
        let socket = Socket::new(Domain::IPV4, kind.nonblocking(), Some(protocol))?;
        socket.set_ip_transparent_v4(true)?;
        // The sockets of an egress process that has just died may not be closed yet.
        socket.set_reuse_address(true)?;
        io::Result::Ok(socket)
    };
    let listener = open(Type::STREAM, Protocol::TCP)?;
    listener.bind(&INTERCEPT.into())?;
    listener.listen(512)?;

    let datagrams = open(Type::DGRAM, Protocol::UDP)?;
    setsockopt(&datagrams, sockopt::Ipv4OrigDstAddr, &true)?;
    datagrams.bind(&INTERCEPT.into())?;

    let raw = open(Type::RAW, Protocol::UDP)?;
    // A raw socket would receive a copy of every datagram. This program, `BPF_RET 0`, drops them.
    raw.attach_filter(&[SockFilter::new(0x06, 0, 0, 0)])?;
    Ok([listener, datagrams, raw, open(Type::RAW, Protocol::ICMPV4)?])
}
