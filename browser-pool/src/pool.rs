//! Starts, shares and stops browsers.
//!
//! ```text
//!  no browser has room -------> open -- age, use, memory, update -> retired
//!                               | empty for the idle time,        | empty
//!                               | or evicted for a new browser    |
//!                               '----------> stopped <------------'<-- a crash, from either
//! ```
//!
//! A retired browser accepts no new sandboxes. A dedicated browser starts out retired.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use guest_image::{Cache, Debian};
use parking_lot::Mutex;
use sandboxd_net::channel::{self, Channel};
use tokio::sync::Notify;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::settings::mib;
use crate::wire::Opening;
use crate::{Chromium, Governor, Identity, Instance, Runtime, Settings};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("this server has no browsers (browser.browsers)")]
    Off,
    #[error("this sandbox was created with no browser")]
    Disabled,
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

/// Only sandboxes that have the same one share a browser.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    pub team: String,
    pub name: Option<String>,
}

#[derive(Debug)]
pub struct Parts {
    pub settings: Settings,
    /// That of sandboxes' ports, with no port number.
    pub domain: String,
    pub cache: Cache,
    pub debian: Debian,
    pub runtime: Box<dyn Runtime>,
    pub governor: Arc<dyn Governor>,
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
    group: Group,
    chromium: Chromium,
    instance: Box<dyn Instance>,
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
        if let Err(error) = self.instance.set_cpu_weight(active) {
            tracing::warn!(pid = self.instance.pid(), "{error:#}");
        }
    }

    fn should_retire(&self, settings: &Settings) -> bool {
        self.started.elapsed().as_secs() >= settings.retire_seconds.into()
            || self.occupancy.lock().served >= settings.retire_agents
            || self.instance.memory_bytes() >= mib(settings.retire_memory_mib) as u64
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
        group: &Group,
        is_dedicated: bool,
        identity: &Identity,
    ) -> Result<(Reservation, Channel), Error> {
        // This runs in its own task, so that cancelling the caller can't leave a browser half
        // started.
        let (pool, group) = (self.clone(), group.clone());
        let reserving = self.tasks.spawn(async move { pool.reserve(&group, is_dedicated).await });
        let reservation = reserving.await.context("finding a browser")??;
        let (ours, theirs) = channel::pair().context("making a channel")?;
        let is_alone = is_dedicated || !self.parts.settings.is_shared();
        let opening =
            Opening { identity: identity.clone(), domain: self.parts.domain.clone(), is_alone };
        let _ = reservation.0.channel.send(&opening, &[theirs.as_fd()]).await;
        Ok((reservation, Channel::new(ours).context("making a channel")?))
    }

    async fn reserve(
        self: &Arc<Self>,
        group: &Group,
        is_dedicated: bool,
    ) -> Result<Reservation, Error> {
        let (settings, team) = (&self.parts.settings, &*group.team);
        if settings.browsers == 0 {
            return Err(Error::Off);
        }
        // If an update can't be used, the browsers that run go on taking sandboxes.
        let chromium = self.newest_chromium().await;
        if let Ok(newest) = &chromium {
            let browsers = self.browsers.lock();
            browsers.iter().filter(|it| it.chromium.root < newest.root).for_each(|it| it.retire());
        }
        if !is_dedicated && let Some(reservation) = self.find_room(group) {
            return Ok(reservation);
        }
        chromium?;
        self.parts.governor.wait_for_room(team).await.map_err(Error::NoMemory)?;
        let start_lock = self.start_lock.lock().await;
        if !is_dedicated && let Some(reservation) = self.find_room(group) {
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
        let started = self.start(group).await;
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
    fn find_room(&self, group: &Group) -> Option<Reservation> {
        let (browsers, settings) = (self.browsers.lock().clone(), &self.parts.settings);
        browsers.iter().filter(|browser| browser.group == *group).find_map(|browser| {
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
        if starting + browsers.iter().filter(|it| counts(&it.group.team)).count() < limit as usize {
            return true;
        }
        let empty = browsers.iter().position(|it| counts(&it.group.team) && it.retire_if_empty());
        empty.map(|index| browsers.remove(index).retire()).is_some()
    }

    async fn start(&self, group: &Group) -> anyhow::Result<Browser> {
        let chromium = self.newest_chromium().await?;
        let started = self.parts.runtime.start(&group.team, &chromium).await;
        let (instance, channel) = started.context("starting a browser")?;
        tracing::info!(pid = instance.pid(), "started a browser");
        Ok(Browser {
            group: group.clone(),
            chromium,
            instance,
            channel,
            started: Instant::now(),
            occupancy: Mutex::default(),
            changed: Notify::new(),
        })
    }

    async fn newest_chromium(&self) -> anyhow::Result<Chromium> {
        let (cache, debian) = (self.parts.cache.clone(), self.parts.debian.clone());
        let getting = tokio::task::spawn_blocking(move || Chromium::get(&cache, &debian));
        let prepare = async {
            let chromium = getting.await??;
            self.parts.runtime.prepare(&chromium).await.map(|()| chromium)
        };
        self.closing.run_until_cancelled(prepare).await.context("the daemon is stopping")?
    }

    async fn supervise(self: Arc<Self>, browser: Arc<Browser>) {
        let settings = &self.parts.settings;
        let why = loop {
            let is_empty = browser.occupancy.lock().active == 0;
            tokio::select! {
                () = browser.instance.exited() => break "it has crashed",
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
        browser.instance.remove().await;
        tracing::info!(pid = browser.instance.pid(), "stopped a browser: {why}");
    }
}
