//! Where browsers run: in jails on the host, or in VMs, which the daemon provides.

use std::fmt::Debug;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use async_trait::async_trait;
use sandboxd_jail::Limits;
use sandboxd_jail::browser::{BrowserJail, BrowserJails};
use sandboxd_net::channel::Channel;
use tokio::time::timeout;

use crate::settings::mib;
use crate::wire::Start;
use crate::{Chromium, Governor, Settings};

const MAX_THREADS: u32 = 8192;

#[async_trait]
pub trait Runtime: Debug + Send + Sync {
    /// Does the slow work that all browsers of this version share, unless that has been done.
    async fn prepare(&self, _chromium: &Chromium) -> Result<()> {
        Ok(())
    }

    /// Returns a browser that is ready for sessions, and its service's main channel.
    async fn start(&self, team: &str, chromium: &Chromium) -> Result<(Box<dyn Instance>, Channel)>;
}

/// What one browser runs in.
#[async_trait]
pub trait Instance: Debug + Send + Sync {
    /// That of its first process on the host.
    fn pid(&self) -> u32;
    /// Without the page cache, which the kernel can reclaim.
    fn memory_bytes(&self) -> u64;
    /// Gives it as much CPU on a busy host as `count` sandboxes get together.
    fn set_cpu_weight(&self, count: u32) -> Result<()>;
    async fn exited(&self);
    async fn remove(&self);
}

/// Builds commands that enter a browser jail and run [`serve`](crate::serve).
pub struct Launcher(pub Box<dyn Fn() -> Command + Send + Sync>);

impl Debug for Launcher {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0().fmt(formatter)
    }
}

/// Runs browsers on the host's kernel.
#[derive(Debug)]
pub struct JailRuntime {
    pub settings: Settings,
    pub jails: BrowserJails,
    pub command: Launcher,
    pub governor: Arc<dyn Governor>,
    pub start_timeout: Duration,
}

#[async_trait]
impl Runtime for JailRuntime {
    async fn start(&self, team: &str, chromium: &Chromium) -> Result<(Box<dyn Instance>, Channel)> {
        let Self { settings, jails, command, governor, start_timeout } = self;
        let limits = Limits {
            memory_bytes: mib(settings.memory_mib) as u64,
            millicores: settings.cpus * 1000,
            threads: MAX_THREADS,
        };
        let (jail, channel) = jails.start(command.0(), chromium.root.clone(), limits).await?;
        let started = Start { settings: *settings, warms_up: false }.send(&channel);
        let late = |_| anyhow!("it did not answer in {start_timeout:?} (start.timeout_seconds)");
        if let Err(error) = timeout(*start_timeout, started).await.map_err(late).flatten() {
            jail.remove().await;
            return Err(error);
        }
        governor.govern(team, jail.handle());
        Ok((Box::new(jail), channel))
    }
}

#[async_trait]
impl Instance for BrowserJail {
    fn pid(&self) -> u32 {
        self.pid()
    }

    fn memory_bytes(&self) -> u64 {
        self.memory_bytes()
    }

    fn set_cpu_weight(&self, count: u32) -> Result<()> {
        self.set_cpu_weight(count)
    }

    async fn exited(&self) {
        self.exited().await;
    }

    async fn remove(&self) {
        self.remove().await;
    }
}
