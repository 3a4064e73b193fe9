//! The daemon's side of the egress processes.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt};
use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, memfd_create};
use socket2::{Domain, Protocol, SockFilter, Socket, Type};
use tokio::process::Child;
use tokio::time::{Instant, sleep, timeout};

use super::{Credentials, MAX_BROWSER_CONNECTIONS, Notice, Order, Report, Rules, Settings};
use crate::channel::{self, Channel};
use crate::namespace::{INTERCEPT, Namespace};

const REPLY_TIMEOUT: Duration = Duration::from_secs(20);
/// A team's process ends once the team has had no guest for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

type OnReport = dyn Fn(&str, Report) + Send + Sync;

/// Gives each team a process when it first needs one, and another whenever that has died.
pub struct Egress {
    pub settings: Settings,
    command: Box<dyn Fn() -> Command + Send + Sync>,
    on_report: Arc<OnReport>,
    /// One that has served nobody, so that no create waits for a process to start.
    spare: Mutex<Option<Process>>,
    /// Each with when it was last in use.
    teams: Mutex<HashMap<String, (Arc<TeamEgress>, Instant)>>,
}

/// One team's process, which stays for as long as this is held.
pub struct TeamEgress {
    pub team: String,
    egress: std::sync::Weak<Egress>,
    process: tokio::sync::Mutex<Option<Process>>,
    credentials: Mutex<Arc<Credentials>>,
    changing: tokio::sync::Mutex<()>,
}

struct Process {
    child: Child,
    channel: Arc<Channel>,
}

impl std::fmt::Debug for Egress {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("Egress")
    }
}

impl std::fmt::Debug for TeamEgress {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.debug_tuple("TeamEgress").field(&self.team).finish()
    }
}

impl Egress {
    /// The command must run [`serve`](super::serve) on its standard input. `on_report` gets a team,
    /// and what its process says.
    pub fn start(
        command: impl Fn() -> Command + Send + Sync + 'static,
        settings: Settings,
        on_report: impl Fn(&str, Report) + Send + Sync + 'static,
    ) -> io::Result<Arc<Self>> {
        let (command, on_report) = (Box::new(command), Arc::new(on_report));
        let (spare, teams) = Default::default();
        let egress = Self { settings, command, on_report, spare, teams };
        *egress.spare.lock() = Some(egress.spawn()?);
        Ok(egress.into())
    }

    /// Returns the operator's address filter, for connections that the daemon itself makes on a
    /// user's behalf.
    pub fn address_filter(&self) -> io::Result<super::AddressFilter> {
        super::AddressFilter::new(&self.settings)
    }

    /// What belongs to no team, such as a stock template, has the empty name.
    pub fn of_team(self: &Arc<Self>, team: &str) -> Arc<TeamEgress> {
        let mut teams = self.teams.lock();
        let (found, used_at) = teams.entry(team.into()).or_insert_with(|| {
            let (process, credentials, changing) = Default::default();
            let egress = Arc::downgrade(self);
            (
                TeamEgress { team: team.into(), egress, process, credentials, changing }.into(),
                Instant::now(),
            )
        });
        *used_at = Instant::now();
        found.clone()
    }

    pub fn teams_with_secrets(&self) -> Vec<Arc<TeamEgress>> {
        let has_secrets = |team: &Arc<TeamEgress>| !team.credentials.lock().secrets.is_empty();
        // Those that have no guest are left out, so that they can become idle.
        let teams = self.teams.lock();
        let in_use = teams.values().map(|(team, _)| team).filter(|it| Arc::strong_count(it) > 1);
        in_use.filter(|it| has_secrets(it)).cloned().collect()
    }

    /// Replaces the spare process, and ends those that are idle. It never returns.
    pub async fn keep_up(self: Arc<Self>) {
        loop {
            sleep(UPKEEP_INTERVAL).await;
            self.teams.lock().retain(|_, (team, used_at)| {
                if Arc::strong_count(team) > 1 {
                    *used_at = Instant::now();
                }
                used_at.elapsed() < IDLE_TIMEOUT
            });
            // A failure is reported when a team needs the process.
            if self.spare.lock().is_none()
                && let Ok(process) = self.spawn()
            {
                *self.spare.lock() = Some(process);
            }
        }
    }

    fn spawn(&self) -> io::Result<Process> {
        let (ours, theirs) = channel::pair()?;
        channel::send(&ours, &self.settings, &[])?;
        let mut command = tokio::process::Command::from((self.command)());
        let child = command.kill_on_drop(true).stdin(theirs).spawn()?;
        Ok(Process { child, channel: Channel::new(ours)?.into() })
    }

    fn process_for(&self, team: &str) -> io::Result<Process> {
        let mut spare = self.spare.lock().take();
        spare.take_if(|it| !matches!(it.child.try_wait(), Ok(None)));
        let process = spare.map_or_else(|| self.spawn(), Ok)?;
        tracing::debug!(team, pid = process.child.id(), "an egress process serves the team");
        let (channel, on_report) = (process.channel.clone(), self.on_report.clone());
        let team = team.to_owned();
        tokio::spawn(async move {
            while let Ok((report, _)) = channel.receive().await {
                on_report(&team, report);
                tokio::task::coop::consume_budget().await;
            }
        });
        Ok(process)
    }
}

impl TeamEgress {
    /// Gives the guest in `namespace` outbound network access, for as long as the attachment lives.
    /// What a guest with no `id` does is not reported.
    pub async fn attach(
        self: &Arc<Self>,
        id: Option<&str>,
        namespace: &Namespace,
        rules: &Rules,
    ) -> io::Result<Attachment> {
        let [listener, datagrams, raw, pings] = namespace.enter(open_sockets)?;
        let (ours, theirs) = channel::pair()?;
        let fds = [theirs.as_fd(), listener.as_fd(), datagrams.as_fd(), raw.as_fd(), pings.as_fd()];
        let order = Order::Attach { id: id.map(Into::into), rules: rules.clone().into() };
        self.send(&order, &fds).await?;
        let (channel, browser_connections) = (Channel::new(ours)?, VecDeque::new());
        Ok(Attachment { channel, browser_connections, _team: self.clone() })
    }

    /// Waits until no other change to its credentials is under way.
    pub async fn begin_change(&self) -> CredentialsChange<'_> {
        CredentialsChange { team: self, _turn: self.changing.lock().await }
    }

    async fn send(&self, order: &Order, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let running = &mut *self.process.lock().await;
        if let Some(process) = running
            && let Some(status) = process.child.try_wait()?
        {
            tracing::error!(
                team = self.team,
                "an egress process ended ({status}); starting another"
            );
            *running = None;
        }
        let process = match running {
            Some(process) => process,
            None => {
                let egress = self.egress.upgrade().ok_or(io::ErrorKind::BrokenPipe)?;
                let (process, credentials) =
                    (egress.process_for(&self.team)?, self.credentials.lock().clone());
                if credentials.authority.is_some() {
                    let file = file_with(&credentials)?;
                    process.channel.send(&Order::UseCredentials, &[file.as_fd()]).await?;
                }
                running.insert(process)
            }
        };
        let sent = async { timeout(REPLY_TIMEOUT, process.channel.send(order, fds)).await? }.await;
        sent.inspect_err(|_| *running = None)
    }
}

#[derive(Debug)]
pub struct CredentialsChange<'a> {
    team: &'a TeamEgress,
    _turn: tokio::sync::MutexGuard<'a, ()>,
}

impl CredentialsChange<'_> {
    pub fn current(&self) -> Arc<Credentials> {
        self.team.credentials.lock().clone()
    }

    /// Returns once the process uses these.
    pub async fn apply(self, new: Credentials) -> io::Result<Arc<Credentials>> {
        let (file, (ours, theirs), new) = (file_with(&new)?, channel::pair()?, Arc::new(new));
        self.team.send(&Order::UseCredentials, &[file.as_fd(), theirs.as_fd()]).await?;
        *self.team.credentials.lock() = new.clone();
        drop(theirs);
        Ok(timeout(REPLY_TIMEOUT, Channel::new(ours)?.closed()).await.map(|()| new)?)
    }
}

/// They may be longer than a message.
fn file_with(credentials: &Credentials) -> io::Result<File> {
    let mut file = File::from(memfd_create("credentials", MemfdFlags::CLOEXEC)?);
    io::Write::write_all(&mut file, &serde_json::to_vec(credentials)?)?;
    file.rewind().map(|()| file)
}

#[derive(Debug)]
pub struct Attachment {
    channel: Channel,
    /// Connections to the browser that arrived during an update.
    browser_connections: VecDeque<OwnedFd>,
    _team: Arc<TeamEgress>,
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
