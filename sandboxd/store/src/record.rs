//! All that the database knows of one sandbox. The JSON columns' new fields need a default.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::TeamId;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SandboxRecord {
    pub id: String,
    pub team: TeamId,
    /// Its owner, and how often that has changed.
    pub node: String,
    pub epoch: u64,
    pub template_id: String,
    pub build_id: String,
    pub hypervisor: String,
    pub envd_version: String,
    pub cpus: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
    pub slot: u32,
    pub lease: String,
    pub access_token: Option<String>,
    pub traffic_token: Option<String>,
    pub metadata: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
    pub network: Network,
    pub lifecycle: Lifecycle,
    /// What it was started from or, while it is paused, will be. None for a template.
    pub base: Option<Base>,
    pub paused: Option<Paused>,
    pub idempotency_key: Option<String>,
    /// Tells a retry from another request that has the same key.
    pub request_digest: Option<String>,
    pub first_start: Option<StartRecord>,
    pub started_at: Timestamp,
    pub end_at: Timestamp,
    pub ended: Option<Ended>,
}

/// How a sandbox was first started.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StartRecord {
    pub at: Timestamp,
    /// As in the metrics.
    pub kind: String,
    pub millis: f64,
    /// The sandbox that it is a fork of.
    pub parent: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ended {
    pub at: Timestamp,
    pub reason: String,
}

/// A sandbox's network settings, as its owner wrote them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Network {
    pub allow_internet_access: Option<bool>,
    pub allow_out: Vec<String>,
    pub deny_out: Vec<String>,
    pub mask_request_host: Option<String>,
    pub hide_localhost_ports: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Base {
    pub snapshot: String,
    /// Whether it was paused or rolled back to this, and not created or forked from it.
    pub is_own: bool,
    /// Whether its VMM maps the snapshot's pages, and doesn't have them all as its own.
    pub is_mapped: bool,
}

/// What a snapshot saves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Keep {
    Memory,
    Disk,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lifecycle {
    /// With none, its timeout kills it.
    pub auto_pause: Option<Keep>,
    pub auto_resume: bool,
    /// The timeout that it was created with.
    pub timeout_seconds: u32,
    pub retention_seconds: Option<u32>,
    /// Whether it shares its browser with no other sandbox.
    pub own_browser: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Paused {
    pub at: Timestamp,
    pub cause: Cause,
    pub keep: Keep,
    /// What went wrong, if anything did.
    pub fault: Option<String>,
    #[serde(default)]
    pub timeout: PausedTimeout,
    /// Whether its latest disk is still in the slot of its lost VM, and in no snapshot.
    #[serde(default)]
    pub is_unsaved: bool,
}

/// What becomes of a sandbox's timeout while it is paused. A pause that its owner never asked for
/// doesn't save it from a timeout that would kill it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PausedTimeout {
    #[default]
    Off,
    /// It stands still until a daemon serves again, since nobody can extend it before.
    Held,
    Running,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Cause {
    /// By a call, or at its timeout.
    Owner,
    /// To its owner it still runs.
    Idle,
    /// The same, while it is on its way to another node, which resumes it.
    Move,
    Shutdown,
    /// Its VM was lost. It has its disk or, if that was lost too, its own last snapshot.
    Crash,
}

impl Cause {
    /// Whether it still runs to its owner.
    pub fn is_hidden(self) -> bool {
        matches!(self, Self::Idle | Self::Move)
    }
}

impl SandboxRecord {
    pub fn mark_paused(&mut self, cause: Cause, keep: Keep, fault: Option<String>) {
        let timeout = match (cause, self.lifecycle.auto_pause) {
            (Cause::Shutdown, None) => PausedTimeout::Held,
            (Cause::Crash, None) => PausedTimeout::Running,
            _ => PausedTimeout::Off,
        };
        let at = crate::now();
        self.paused = Some(Paused { at, cause, keep, fault, timeout, is_unsaved: false });
    }

    pub fn is_unsaved(&self) -> bool {
        self.paused.as_ref().is_some_and(|paused| paused.is_unsaved)
    }

    /// Whether its latest disk is in the slot that it names.
    pub fn needs_slot(&self) -> bool {
        self.ended.is_none() && (self.paused.is_none() || self.is_unsaved())
    }

    pub fn paused_timeout(&self) -> PausedTimeout {
        self.paused.as_ref().map_or(PausedTimeout::Off, |paused| paused.timeout)
    }

    pub fn has_own_snapshot(&self) -> bool {
        self.base.as_ref().is_some_and(|base| base.is_own)
    }

    pub fn seems_paused(&self) -> bool {
        self.paused.as_ref().is_some_and(|paused| !paused.cause.is_hidden())
    }

    /// When a paused sandbox is deleted.
    pub fn expires_at(&self) -> Option<Timestamp> {
        let paused = self.paused.as_ref().filter(|_| self.seems_paused())?;
        let retained =
            self.lifecycle.retention_seconds.map(i64::from).map(SignedDuration::from_secs);
        let timeout = (paused.timeout == PausedTimeout::Running).then_some(self.end_at);
        retained.map(|time| paused.at + time).into_iter().chain(timeout).min()
    }
}
