//! The pager: an unprivileged process that shows other nodes' files in a FUSE mount, and fetches
//! each block when it is first read. Guests map those files, so it outlives the daemon. For the
//! same reason it is the one to freeze them when a dead daemon's lease runs out.
//!
//! This is the daemon's side of it.

mod fs;
mod lazy;
mod service;
mod tree;
mod wire;

use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use rustix::mount::{UnmountFlags, unmount};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

pub use self::service::{PagerOptions, run_pager};
use self::wire::Answer;
pub use self::wire::Traffic;
pub(crate) use self::wire::{Entry, Request, Setup};

/// These are names in the node's `cluster` folder.
pub(crate) const FILE_STORE: &str = "files";
pub(crate) const MOUNT: &str = "view";
pub(crate) const DEVICE_MOUNTS: &str = "device";
const SOCKET: &str = "pager.sock";
const TIMEOUT: Duration = Duration::from_secs(2);

/// Makes the command that calls [`run_pager`]. Its last argument is appended to it, and has the
/// [`PagerOptions`] as JSON.
pub struct Launcher(pub Box<dyn Fn() -> Command + Send + Sync>);

impl std::fmt::Debug for Launcher {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("Launcher")
    }
}

#[derive(Debug)]
pub struct Pager {
    options: PagerOptions,
    launcher: Launcher,
    setup: Setup,
    decrypts: AtomicBool,
    /// How many pagers this daemon has set up, and whether the one that runs is among them.
    starts: tokio::sync::Mutex<(u64, bool)>,
}

impl Pager {
    pub(crate) fn new(options: PagerOptions, launcher: Launcher, setup: Setup) -> Self {
        let (decrypts, starts) = Default::default();
        Self { options, launcher, setup, decrypts, starts }
    }

    /// Whether the one that runs reads encrypted objects. It may be of an earlier release.
    pub fn decrypts(&self) -> bool {
        self.decrypts.load(Ordering::SeqCst)
    }

    /// Finds the pager, or starts one. Returns a number that changes with each new pager.
    pub async fn ensure(&self) -> Result<u64> {
        let (starts, is_set_up) = &mut *self.starts.lock().await;
        if self.connect().await.is_err() {
            *is_set_up = false;
            self.start().await.context("starting the pager")?;
        }
        if !*is_set_up {
            let answer = self.call(&Request::SetUp(self.setup.clone())).await?;
            if !answer.decrypts {
                tracing::warn!(
                    "this node's pager is from before the upgrade, and can't decrypt the bucket; \
                     stop the daemon once without --keep-sandboxes to replace it"
                );
            }
            self.decrypts.store(answer.decrypts, Ordering::SeqCst);
            (*starts, *is_set_up) = (*starts + 1, true);
        }
        Ok(*starts)
    }

    async fn start(&self) -> Result<()> {
        let mut command = (self.launcher.0)();
        let mut child = command.arg(serde_json::to_string(&self.options)?).spawn()?;
        while self.connect().await.is_err() {
            if let Some(status) = child.try_wait()? {
                bail!("it ended with {status}");
            }
            sleep(Duration::from_millis(5)).await;
        }
        std::thread::spawn(move || child.wait());
        Ok(())
    }

    async fn connect(&self) -> std::io::Result<UnixStream> {
        // The folder's own path may be too long for a socket's address.
        let folder = File::open(&self.options.folder)?;
        UnixStream::connect(format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd())).await
    }

    /// Dropping the future cancels the request.
    pub(crate) async fn call(&self, request: &Request) -> Result<Traffic> {
        let exchange = async {
            let (mut stream, mut answer) = (self.connect().await?, Vec::new());
            stream.write_all(&[serde_json::to_vec(request)?, b"\n".into()].concat()).await?;
            stream.read_to_end(&mut answer).await?;
            anyhow::Ok(serde_json::from_slice::<Answer>(&answer)?)
        };
        exchange.await.context("asking the pager")?.map_err(|message| anyhow!(message))
    }

    pub(crate) async fn extend(self: &Arc<Self>, until: Duration) -> Result<()> {
        // In a task, so that a start that is slow is not begun again.
        let pager = self.clone();
        let extend =
            async move { pager.ensure().await.and(pager.call(&Request::Extend(until)).await) };
        timeout(TIMEOUT, tokio::spawn(extend)).await??.map(drop)
    }

    pub async fn traffic(&self) -> Result<Traffic> {
        timeout(TIMEOUT, self.call(&Request::Count)).await?
    }

    /// Stops the pager. No guest may be using it.
    pub async fn quit(&self) -> Result<()> {
        let _ = timeout(TIMEOUT, self.call(&Request::Quit)).await;
        let _ = unmount(self.options.folder.join(MOUNT), UnmountFlags::DETACH);
        sandboxd_jail::remove_pagers_cgroup(&self.options.slots).await
    }
}
