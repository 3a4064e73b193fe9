//! Starts, shares and stops browsers.
//!
//! ```text
//!  no browser has room -------> open --- age, use or memory ---> retired
//!                               | empty for the idle time,        | empty
//!                               | or evicted for a new browser    |
//!                               '----------> stopped <------------'<-- a crash, from either
//! ```
//!
//! A retired browser accepts no new sandboxes. A dedicated browser starts out retired.

use std::os::fd::AsFd;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use async_trait::async_trait;
use guest_image::{Cache, Debian};
use parking_lot::Mutex;
use sandboxd_jail::browser::{BrowserJail, BrowserJails};
use sandboxd_jail::{JailHandle, Limits};
use sandboxd_net::channel::{self, Channel};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::settings::mib;
use crate::wire::Reply;
use crate::{Identity, Settings, install};

const MAX_THREADS: u32 = 8192;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("this server has no browsers (browser.browsers)")]
    Off,
    #[error("your team has its {0} browsers, and none has room (browser.browsers_per_team)")]
    TeamFull(u32),
    #[error("this server has its {0} browsers, and none has room for you (browser.browsers)")]
    Full(u32),
    #[error("{0}")]
    NoMemory(String),
    /// The message comes from the browser's service.
    #[error("{0}")]
    Refused(String),
    #[error("{0:#}")]
    Failed(#[from] anyhow::Error),
}

/// Builds commands that enter a browser jail and run [`serve`](crate::serve).
pub struct Launcher(pub Box<dyn Fn() -> Command + Send + Sync>);

impl std::fmt::Debug for Launcher {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0().fmt(formatter)
    }
}

/// Shares the host's memory between browsers and sandboxes.
#[async_trait]
pub trait Governor: std::fmt::Debug + Send + Sync {
    /// Waits until a browser may start, or says why none may.
    async fn wait_for_room(&self, team: &str) -> Result<(), String>;

    /// Takes charge of a browser's jail, until that ends.
    fn govern(&self, team: &str, jail: JailHandle);

    /// Resolves while memory is too short to keep a browser that nobody uses.
    async fn under_pressure(&self);
}

#[derive(Debug)]
pub struct Parts {
    pub settings: Settings,
    pub cache: Cache,
    pub debian: Debian,
    pub jails: BrowserJails,
    pub command: Launcher,
    pub governor: Arc<dyn Governor>,
    pub start_timeout: Duration,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub browsers: usize,
    pub agents: usize,
}

#[derive(Debug)]
pub struct BrowserPool {
    parts: Parts,
    browsers: Mutex<Vec<Arc<Browser>>>,
    /// The team of each browser that is starting. When both locks are needed, take `browsers`
    /// first.
    starting: Mutex<Vec<String>>,
    /// Held while a shared browser starts, so that a burst of sandboxes waits for it instead of
    /// starting one each.
    start_lock: tokio::sync::Mutex<()>,
    closing: CancellationToken,
    tasks: TaskTracker,
}

#[derive(Debug)]
struct Browser {
    team: String,
    jail: BrowserJail,
    channel: Channel,
    started: Instant,
    occupancy: Mutex<Occupancy>,
    changed: Notify,
}

#[derive(Debug, Default)]
struct Occupancy {
    active: u32,
    served: u32,
    is_retired: bool,
}

/// Counts one sandbox against a browser's capacity, until it is dropped.
#[derive(Debug)]
pub(crate) struct Reservation(Arc<Browser>);

impl Reservation {
    /// Keeps new sandboxes away from a browser that has not answered.
    pub fn retire_browser(&self) {
        self.0.retire();
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.occupancy.lock().active -= 1;
        self.0.changed.notify_one();
    }
}

impl Browser {
    fn retire(&self) {
        self.occupancy.lock().is_retired = true;
        self.changed.notify_one();
    }

    /// Sets the CPU weight so that the browser's sandboxes get as much as they would with a browser
    /// each.
    fn update_cpu_weight(&self) {
        let active = self.occupancy.lock().active;
        if let Err(error) = self.jail.set_cpu_weight(active) {
            tracing::warn!(browser = self.jail.number(), "{error:#}");
        }
    }

    fn should_retire(&self, settings: &Settings) -> bool {
        self.started.elapsed().as_secs() >= settings.retire_seconds.into()
            || self.occupancy.lock().served >= settings.retire_agents
            || self.jail.memory_bytes() >= mib(settings.retire_memory_mib) as u64
    }

    fn admit(self: &Arc<Self>, settings: &Settings) -> Option<Reservation> {
        let mut occupancy = self.occupancy.lock();
        if occupancy.is_retired || occupancy.active >= settings.agents {
            return None;
        }
        (occupancy.active, occupancy.served) = (occupancy.active + 1, occupancy.served + 1);
        self.changed.notify_one();
        Some(Reservation(self.clone()))
    }

    /// Retires the browser if it has no sandboxes, and returns whether it had none.
    fn retire_if_empty(&self) -> bool {
        let mut occupancy = self.occupancy.lock();
        occupancy.is_retired |= occupancy.active == 0;
        occupancy.active == 0
    }
}

impl BrowserPool {
    pub fn new(parts: Parts) -> Arc<Self> {
        Arc::new(Self {
            parts,
            browsers: Mutex::default(),
            starting: Mutex::default(),
            start_lock: tokio::sync::Mutex::default(),
            closing: CancellationToken::new(),
            tasks: TaskTracker::new(),
        })
    }

    pub fn counts(&self) -> Counts {
        let browsers = self.browsers.lock();
        let agents = browsers.iter().map(|browser| browser.occupancy.lock().active as usize).sum();
        Counts { browsers: browsers.len(), agents }
    }

    /// Returns when no browser is left.
    pub async fn close(&self) {
        self.closing.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// Opens a session for a sandbox in one of the team's browsers. Returns the reservation and the
    /// daemon's end of the session's channel, which is closed if the browser has just died.
    pub(crate) async fn open_session(
        self: &Arc<Self>,
        team: &str,
        is_dedicated: bool,
        identity: &Identity,
    ) -> Result<(Reservation, Channel), Error> {
        // This runs in its own task, so that cancelling the caller can't leave a browser half
        // started.
        let (pool, team) = (self.clone(), team.to_owned());
        let reserving = self.tasks.spawn(async move { pool.reserve(&team, is_dedicated).await });
        let reservation = reserving.await.context("finding a browser")??;
        let (ours, theirs) = channel::pair().context("making a channel")?;
        let _ = reservation.0.channel.send(identity, &[theirs.as_fd()]).await;
        Ok((reservation, Channel::new(ours).context("making a channel")?))
    }

    async fn reserve(
        self: &Arc<Self>,
        team: &str,
        is_dedicated: bool,
    ) -> Result<Reservation, Error> {
        let settings = &self.parts.settings;
        if settings.browsers == 0 {
            return Err(Error::Off);
        }
        if !is_dedicated && let Some(reservation) = self.find_room(team) {
            return Ok(reservation);
        }
        self.parts.governor.wait_for_room(team).await.map_err(Error::NoMemory)?;
        let start_lock = self.start_lock.lock().await;
        if !is_dedicated && let Some(reservation) = self.find_room(team) {
            return Ok(reservation);
        }
        if !self.make_room(settings.browsers_per_team, |owner| owner == team) {
            return Err(Error::TeamFull(settings.browsers_per_team));
        }
        if !self.make_room(settings.browsers, |_| true) {
            return Err(Error::Full(settings.browsers));
        }
        self.starting.lock().push(team.into());
        // No other sandbox could join a browser that is not shared, so others needn't wait for it.
        let _start_lock = (!is_dedicated && settings.is_shared()).then_some(start_lock);
        let started = self.start(team, is_dedicated).await;
        let (mut browsers, mut starting) = (self.browsers.lock(), self.starting.lock());
        let ours = starting.iter().position(|owner| owner == team).expect("it was pushed");
        starting.swap_remove(ours);
        let browser = Arc::new(started?);
        let reservation = browser.admit(settings).expect("it is new");
        browser.occupancy.lock().is_retired = is_dedicated;
        browsers.push(browser.clone());
        self.tasks.spawn(self.clone().supervise(browser));
        Ok(reservation)
    }

    /// The oldest browsers are filled first, so that the others can drain.
    fn find_room(&self, team: &str) -> Option<Reservation> {
        let (browsers, settings) = (self.browsers.lock().clone(), &self.parts.settings);
        browsers.iter().filter(|browser| browser.team == team).find_map(|browser| {
            if browser.should_retire(settings) {
                browser.retire();
            }
            browser.admit(settings)
        })
    }

    /// Whether another browser may start, given a limit on the browsers of the teams that `counts`
    /// selects. At the limit, an empty one is evicted to make room.
    fn make_room(&self, limit: u32, counts: impl Fn(&str) -> bool) -> bool {
        let mut browsers = self.browsers.lock();
        let starting = self.starting.lock().iter().filter(|team| counts(team)).count();
        if starting + browsers.iter().filter(|it| counts(&it.team)).count() < limit as usize {
            return true;
        }
        let empty = browsers.iter().position(|it| counts(&it.team) && it.retire_if_empty());
        empty.map(|index| browsers.remove(index).retire()).is_some()
    }

    async fn start(&self, team: &str, is_dedicated: bool) -> anyhow::Result<Browser> {
        let Parts { settings, cache, debian, jails, command, governor, start_timeout } =
            &self.parts;
        let (cache, debian) = (cache.clone(), debian.clone());
        let installing = tokio::task::spawn_blocking(move || install(&cache, &debian));
        let root = self
            .closing
            .run_until_cancelled(installing)
            .await
            .context("the daemon is stopping")???;
        let limits = Limits {
            memory_bytes: mib(settings.memory_mib) as u64,
            millicores: settings.cpus * 1000,
            threads: MAX_THREADS,
        };
        let (jail, channel) = jails.start(command.0(), root, limits).await?;
        let greet = async {
            let retire_agents = if is_dedicated { 1 } else { settings.retire_agents };
            channel.send(&Settings { retire_agents, ..*settings }, &[]).await?;
            let (reply, _): (Reply, _) =
                channel.receive().await.context("its service ended; the daemon's log says why")?;
            reply.map_err(|why| anyhow!(why))
        };
        let late = |_| anyhow!("it did not answer in {start_timeout:?} (start.timeout_seconds)");
        if let Err(error) = timeout(*start_timeout, greet).await.map_err(late).flatten() {
            jail.remove().await;
            return Err(error.context("starting a browser"));
        }
        tracing::info!(browser = jail.number(), pid = jail.pid(), "started a browser");
        governor.govern(team, jail.handle());
        Ok(Browser {
            team: team.to_owned(),
            jail,
            channel,
            started: Instant::now(),
            occupancy: Mutex::default(),
            changed: Notify::new(),
        })
    }

    async fn supervise(self: Arc<Self>, browser: Arc<Browser>) {
        let settings = &self.parts.settings;
        let why = loop {
            let is_empty = browser.occupancy.lock().active == 0;
            tokio::select! {
                () = browser.jail.exited() => break "it has crashed",
                () = self.closing.cancelled() => break "the daemon is stopping",
                () = sleep(settings.idle()) => if browser.retire_if_empty() {
                    break "it is idle";
                },
                () = self.parts.governor.under_pressure(), if is_empty => if browser.retire_if_empty() {
                    break "memory is low";
                },
                () = browser.changed.notified() => {
                    browser.update_cpu_weight();
                    let is_done =
                        browser.should_retire(settings) || browser.occupancy.lock().is_retired;
                    if is_done && browser.retire_if_empty() {
                        break "it is retired";
                    }
                }
            }
        };
        browser.retire();
        self.browsers.lock().retain(|other| !Arc::ptr_eq(other, &browser));
        browser.jail.remove().await;
        tracing::info!(browser = browser.jail.number(), "stopped a browser: {why}");
    }
}
