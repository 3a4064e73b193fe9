//! Starts volumes' servers, or finds those that an earlier daemon has left. While a server is in
//! use, a task stores its reports and grants it room.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use sandboxd_admission::Admission;
use sandboxd_common::KeyedLocks;
use sandboxd_jail::SideCgroup;
use sandboxd_net::channel::Channel;
use sandboxd_store::{Store, TeamId};
use sandboxd_volume_server::{Grant, Order, Outcome, Report, Storage};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::account::Account;
use crate::folders::Folders;
use crate::settings::HostFolder;

/// A server with no client ends after this long.
const IDLE_TIME: Duration = Duration::from_secs(10);
const START_TIMEOUT: Duration = Duration::from_secs(30);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
/// A process that has begun to exit has closed all its sockets after this long.
const EXIT_TIME: Duration = Duration::from_millis(100);
const HOST_PREFIX: &str = "host-";

/// Makes the command that runs a server as this uid, for this folder. The last argument says
/// whether other processes can change its files.
pub struct Launcher(pub Box<MakeCommand>);
type MakeCommand = dyn Fn(u32, &Path, Storage, bool) -> Command + Send + Sync;

impl std::fmt::Debug for Launcher {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("Launcher")
    }
}

/// What a server serves.
#[derive(Clone, Debug)]
pub enum Source {
    Volume(String),
    /// Each team has a server of its own, so that none can use up another's.
    HostFolder(HostFolder, TeamId),
    /// Whatever the server at this socket has. None is started for it.
    Running(String),
}

impl Source {
    /// The name of its server's socket.
    fn key(&self) -> String {
        match self {
            Self::Volume(key) | Self::Running(key) => key.clone(),
            Self::HostFolder(folder, team) => format!("{}{}", key_prefix(folder), team.as_str()),
        }
    }
}

/// A host's folder gets other servers if its settings change.
fn key_prefix(HostFolder { path, teams, writable }: &HostFolder) -> String {
    let (path, teams) = (path.as_os_str().as_encoded_bytes(), teams.join(" "));
    let digest = guest_image::digest(&[path, teams.as_bytes(), &[(*writable).into()]]);
    format!("{HOST_PREFIX}{digest}-")
}

/// Has the next daemon measure a volume anew, as it does if the volume's server has died and left its
/// socket in `servers_folder`.
pub fn mark_for_recount(servers_folder: &std::path::Path, volume: &str) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(servers_folder)?;
    fs::write(servers_folder.join(volume), "")
}

#[derive(Debug)]
pub struct Servers {
    pub launcher: Launcher,
    pub store: Store,
    pub admission: Arc<Admission>,
    /// None in a cluster that has no shared folder.
    pub folders: Option<Folders>,
    pub is_in_cluster: bool,
    /// It has the sockets.
    pub folder: PathBuf,
    pub slots: PathBuf,
    /// For a host's folder that belongs to root.
    pub uid: u32,
    pub running: Running,
}

#[derive(Debug, Default)]
pub struct Running {
    /// When each server last got an order. Its task holds that.
    used_at: Mutex<HashMap<String, Weak<Mutex<Instant>>>>,
    /// Held while a server starts, takes an order or ends.
    turns: KeyedLocks<String>,
    tasks: TaskTracker,
    closing: CancellationToken,
    is_any_kept: AtomicBool,
}

impl Servers {
    /// The server answers on the result.
    pub async fn order(
        self: &Arc<Self>,
        source: &Source,
        order: &Order,
        fds: &[BorrowedFd<'_>],
    ) -> Result<Channel> {
        let key = source.key();
        let _turn = self.running.turns.lock(key.clone()).await;
        let task = self.running.used_at.lock().get(&key).and_then(Weak::upgrade);
        let channel = match (self.connect(&key), task) {
            (Ok(channel), Some(used_at)) => {
                *used_at.lock() = Instant::now();
                channel
            }
            _ => {
                self.start_task(source).await?;
                self.connect(&key)?
            }
        };
        channel.send(order, fds).await?;
        Ok(channel)
    }

    /// Takes over the servers that still run. Those of host folders that are no longer offered, or
    /// not on the same terms, lose their clients.
    pub async fn adopt(self: &Arc<Self>, offered: impl Iterator<Item = &HostFolder>) -> Result<()> {
        let offered: Vec<_> = offered.map(key_prefix).collect();
        for entry in fs::read_dir(&self.folder)? {
            let entry = entry?;
            let key = entry.file_name().to_string_lossy().into_owned();
            if entry.file_type()?.is_dir() {
                // A freeze was cut short.
                fs::remove_dir_all(entry.path())?;
                continue;
            }
            let is_revoked =
                key.starts_with(HOST_PREFIX) && !offered.iter().any(|it| key.starts_with(it));
            let order =
                if is_revoked { Order::Empty } else { Order::Watch { name: String::new() } };
            if self.dial(&key).is_ok()
                && let Err(error) = self.order(&Source::Running(key.clone()), &order, &[]).await
            {
                tracing::warn!("taking over the server of {key}: {error:#}");
            }
        }
        Ok(())
    }

    /// Stores the last reports. Only servers that still have guests run on.
    pub async fn close(&self) {
        let Running { closing, tasks, is_any_kept, .. } = &self.running;
        closing.cancel();
        tasks.close();
        if timeout(CLOSE_TIMEOUT, tasks.wait()).await.is_ok()
            && !is_any_kept.load(Relaxed)
            && let Err(error) = SideCgroup::Volumes.destroy(&self.slots).await
        {
            tracing::warn!("removing the cgroup of volumes' servers: {error:#}");
        }
    }

    async fn start_task(self: &Arc<Self>, source: &Source) -> Result<()> {
        ensure!(!self.running.closing.is_cancelled(), "the daemon is stopping");
        let key = source.key();
        let greet = async |channel: Channel| {
            channel.send(&Order::Control, &[]).await?;
            let report = timeout(START_TIMEOUT, channel.receive::<Report>()).await??.0;
            io::Result::Ok((channel, report))
        };
        let is_gone = |error: &io::Error| {
            matches!(error.kind(), io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound)
        };
        let mut greeted = async { greet(self.connect(&key)?).await }.await;
        if greeted.as_ref().is_err_and(|error| !is_gone(error)) {
            // It may have been just ending. No second server must ever run beside it.
            sleep(EXIT_TIME).await;
            greeted = async { greet(self.connect(&key)?).await }.await;
        }
        let (channel, report) = match greeted {
            Err(error) if is_gone(&error) => {
                let (this, source) = (self.clone(), source.clone());
                let channel = Channel::new(spawn_blocking(move || this.spawn(&source)).await??)?;
                let greeted =
                    greet(channel).await.context("its server did not start; the log says why")?;
                // Only a server that has reported all has its socket removed.
                if error.kind() == io::ErrorKind::ConnectionRefused {
                    self.connect(&key)?.send(&Order::Recount, &[]).await?;
                }
                greeted
            }
            other => other.context("its server does not answer")?,
        };
        let used_at = Arc::new(Mutex::new(Instant::now()));
        let mut all = self.running.used_at.lock();
        all.retain(|_, it| it.strong_count() > 0);
        all.insert(key.clone(), Arc::downgrade(&used_at));
        self.running.tasks.spawn(self.clone().keep_granting(key, channel, report, used_at));
        Ok(())
    }

    /// Returns a connection to the new server. It blocks.
    fn spawn(&self, source: &Source) -> Result<OwnedFd> {
        let mut command = match source {
            Source::Volume(id) => {
                let folders = self.folders.as_ref().context("this node has no volumes.folder")?;
                let uid = folders.owner(id)?;
                (self.launcher.0)(uid, &folders.of(id), Storage::Volume, self.is_in_cluster)
            }
            Source::HostFolder(HostFolder { path, writable, .. }, _) => {
                let uid = path.metadata().with_context(|| path.display().to_string())?.uid();
                ensure!(uid != 0 || !writable, "a writable host folder must not belong to root");
                let storage = Storage::HostFolder { is_writable: *writable };
                (self.launcher.0)(if uid == 0 { self.uid } else { uid }, path, storage, true)
            }
            Source::Running(_) => bail!("its server has ended"),
        };
        let (key, listener) = (source.key(), socket(SocketFlags::empty())?);
        let _ = fs::remove_file(self.folder.join(&key));
        self.at_socket(&key, |address| rustix::net::bind(&listener, address))?;
        rustix::net::listen(&listener, 4096)?;
        let connection = self.dial(&key)?;
        let mut child = command.stdin(listener).spawn().context("starting its server")?;
        std::thread::spawn(move || child.wait());
        Ok(connection)
    }

    fn connect(&self, key: &str) -> io::Result<Channel> {
        Channel::new(self.dial(key)?)
    }

    fn dial(&self, key: &str) -> io::Result<OwnedFd> {
        let socket = socket(SocketFlags::NONBLOCK)?;
        self.at_socket(key, |address| rustix::net::connect(&socket, address)).map(|()| socket)
    }

    fn at_socket(
        &self,
        key: &str,
        call: impl FnOnce(&SocketAddrUnix) -> rustix::io::Result<()>,
    ) -> io::Result<()> {
        // The folder's own path may be too long for a socket's address.
        let folder = File::open(&self.folder)?;
        Ok(call(&SocketAddrUnix::new(format!("/proc/self/fd/{}/{key}", folder.as_raw_fd()))?)?)
    }

    async fn keep_granting(
        self: Arc<Self>,
        key: String,
        channel: Channel,
        mut report: Report,
        used_at: Arc<Mutex<Instant>>,
    ) {
        let folders = self.folders.clone().filter(|_| !key.starts_with(HOST_PREFIX));
        let mut account = Account::new(key.clone(), folders, &self.store, &self.admission);
        let mut was_closing = false;
        loop {
            let grant = Some(account.settle(report).await);
            // Clients get one more report's time to leave.
            if was_closing && report.orders > 0 {
                self.running.is_any_kept.store(true, Relaxed);
                return drop(channel.send(&grant, &[]).await);
            }
            if report.orders == 0 && !report.has_news() && account.is_stored() {
                let _turn = self.running.turns.lock(key.clone()).await;
                if was_closing || used_at.lock().elapsed() >= IDLE_TIME {
                    drop(used_at);
                    return self.end(&key, &channel).await;
                }
            }
            was_closing = self.running.closing.is_cancelled();
            let exchange = async {
                channel.send(&grant, &[]).await?;
                channel.receive().await
            };
            match exchange.await {
                Ok((next, _)) => report = next,
                // The next order finds that the socket is dead, and starts another.
                Err(error) => return tracing::error!("the server of {key} has ended: {error}"),
            }
        }
    }

    async fn end(&self, key: &str, channel: &Channel) {
        let _ = channel.send(&None::<Grant>, &[]).await;
        let _ = timeout(CLOSE_TIMEOUT, channel.closed()).await;
        for _ in 0..2 {
            if self.dial(key).is_err() {
                return drop(fs::remove_file(self.folder.join(key)));
            }
            sleep(EXIT_TIME).await;
        }
    }
}

fn socket(flags: SocketFlags) -> io::Result<OwnedFd> {
    let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
    Ok(rustix::net::socket_with(family, kind, flags | SocketFlags::CLOEXEC, None)?)
}

/// Waits until an order has been carried out.
pub async fn outcome(channel: &Channel) -> Result<Outcome> {
    match channel.receive().await.context("the volume's server has ended")?.0 {
        Outcome::Failed(why) => bail!("{why}"),
        other => Ok(other),
    }
}
