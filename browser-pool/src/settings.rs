//! The `[browser]` part of the config file. `packaging/config.toml` explains each key.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

/// Chromium ends when a message on its pipe is over 100 MiB.
pub(crate) const MAX_PIPE_MESSAGE_MIB: u32 = 96;

/// What separates a browser from the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Isolation {
    /// A VM where sandboxes are KVM guests, and otherwise a jail.
    Auto,
    Vm,
    Jail,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub isolation: Isolation,
    /// How many sandboxes share one browser.
    pub agents: u32,
    pub browsers: u32,
    pub browsers_per_team: u32,
    pub cpus: u32,
    pub memory_mib: u32,
    /// Applies both to a sandbox that has no client, and to a browser that has no sandbox.
    pub idle_seconds: u32,
    /// Past any of these three, a browser takes no more sandboxes.
    pub retire_seconds: u32,
    pub retire_agents: u32,
    pub retire_memory_mib: u32,
    /// This limit and those below apply to each sandbox.
    pub max_tabs: u32,
    pub max_message_mib: u32,
    pub max_queued_mib: u32,
    pub max_transfer_mib: u32,
    pub max_page_mib: u32,
    pub spin_seconds: u32,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            isolation: Isolation::Auto,
            agents: 10,
            browsers: 64,
            browsers_per_team: 32,
            cpus: 4,
            memory_mib: 16_384,
            idle_seconds: 300,
            retire_seconds: 3600,
            retire_agents: 200,
            retire_memory_mib: 4096,
            max_tabs: 32,
            max_message_mib: 72,
            max_queued_mib: 128,
            max_transfer_mib: 512,
            max_page_mib: 1024,
            spin_seconds: 30,
        }
    }
}

impl Settings {
    pub fn check(&self) -> Result<()> {
        for (name, value, range) in [
            ("agents", self.agents, 1..=1000),
            ("browsers", self.browsers, 0..=10_000),
            ("cpus", self.cpus, 1..=1024),
            ("memory_mib", self.memory_mib, 256..=u32::MAX),
            ("idle_seconds", self.idle_seconds, 1..=u32::MAX),
            ("retire_seconds", self.retire_seconds, 1..=u32::MAX),
            ("retire_agents", self.retire_agents, 1..=u32::MAX),
            ("retire_memory_mib", self.retire_memory_mib, 1..=u32::MAX),
            ("max_tabs", self.max_tabs, 1..=u32::MAX),
            ("max_message_mib", self.max_message_mib, 1..=MAX_PIPE_MESSAGE_MIB),
            ("max_queued_mib", self.max_queued_mib, self.max_message_mib..=u32::MAX),
            ("max_transfer_mib", self.max_transfer_mib, 1..=u32::MAX),
            ("max_page_mib", self.max_page_mib, 64..=u32::MAX),
            ("spin_seconds", self.spin_seconds, 1..=u32::MAX),
        ] {
            ensure!(value >= *range.start(), "browser.{name} must be at least {}", range.start());
            ensure!(value <= *range.end(), "browser.{name} may be at most {}", range.end());
        }
        Ok(())
    }

    /// Whether a browser may ever serve a second sandbox.
    pub(crate) fn is_shared(&self) -> bool {
        self.retire_agents > 1
    }

    pub(crate) fn idle(&self) -> Duration {
        Duration::from_secs(self.idle_seconds.into())
    }
}

pub(crate) const fn mib(count: u32) -> usize {
    (count as usize) << 20
}
