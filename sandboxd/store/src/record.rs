//! All that the database knows of one sandbox. The types with `Serialize` are stored as JSON, so a
//! new field of theirs needs a default. Some indexes of the table match the JSON of [`Paused`].

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::TeamId;
use crate::clock::now;
use crate::spec::{Keep, SandboxSpec};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SandboxRecord {
    pub id: String,
    pub team: TeamId,
    pub spec: SandboxSpec,
    /// The node that owns it, and how often it has changed nodes.
    pub node: String,
    pub epoch: u64,
    /// The name that it was created from, and the folder of the template that it runs on.
    pub template_id: String,
    pub build_id: String,
    pub hypervisor: String,
    pub envd_version: String,
    pub cpus: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
    /// The slot of its latest VM, and the random id of that use of the slot.
    pub slot: u32,
    pub lease: String,
    pub access_token: Option<String>,
    pub traffic_token: Option<String>,
    /// The snapshot that it was started from or, while it is paused, will be. None for a template.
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
    /// The label `kind` of the metric `start_seconds`.
    pub kind: String,
    pub millis: f64,
    /// The sandbox that it is a fork of.
    pub parent: Option<String>,
    /// Its parent's parent, and so on. Only the nearest are kept.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ancestors: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ended {
    pub at: Timestamp,
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Base {
    pub snapshot: String,
    /// Whether the sandbox was paused or rolled back to this, and not created or forked from it.
    pub is_own: bool,
    /// Whether its VMM has an image of the snapshot in place of the template's memory file.
    pub is_mapped: bool,
}

impl Base {
    /// For a sandbox that is paused in this snapshot of itself.
    pub fn own(snapshot: String) -> Self {
        Self { snapshot, is_own: true, is_mapped: false }
    }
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
    /// Whether its processes are still in that slot, frozen, because they could not be saved.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_frozen: bool,
}

/// What becomes of a sandbox's timeout while it is paused. A pause that its owner never asked for
/// doesn't save it from a timeout that would kill it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PausedTimeout {
    #[default]
    Off,
    /// The timeout stands still until a daemon serves again, since nobody can extend it before.
    Held,
    Running,
}

/// Why a sandbox was paused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Cause {
    /// Its owner asked for it, by a call or by `autoPause`.
    Owner,
    /// It was idle. The API still reports it as running.
    Idle,
    /// It is on its way to another node, which resumes it. The API still reports it as running.
    Move,
    /// The daemon stopped.
    Shutdown,
    /// Its VM was lost. It has its disk or, if that was lost too, its own last snapshot.
    Crash,
}

impl Cause {
    /// Whether the API still reports the sandbox as running.
    pub fn is_hidden(self) -> bool {
        matches!(self, Self::Idle | Self::Move)
    }
}

impl SandboxRecord {
    pub fn mark_paused(&mut self, cause: Cause, keep: Keep, fault: Option<String>) {
        let timeout = match (cause, self.spec.auto_pause) {
            (Cause::Shutdown, None) => PausedTimeout::Held,
            (Cause::Crash, None) => PausedTimeout::Running,
            _ => PausedTimeout::Off,
        };
        let (is_unsaved, is_frozen) = (false, false);
        self.paused =
            Some(Paused { at: now(), cause, keep, fault, timeout, is_unsaved, is_frozen });
    }

    pub fn pause_cause(&self) -> Option<Cause> {
        self.paused.as_ref().map(|paused| paused.cause)
    }

    pub fn is_unsaved(&self) -> bool {
        self.paused.as_ref().is_some_and(|paused| paused.is_unsaved)
    }

    pub fn is_frozen(&self) -> bool {
        self.paused.as_ref().is_some_and(|paused| paused.is_frozen)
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

    /// Whether the API reports it as paused.
    pub fn seems_paused(&self) -> bool {
        self.pause_cause().is_some_and(|cause| !cause.is_hidden())
    }

    /// Whether it needs no task until somebody asks for it, or until [`Self::due_at`]. Such a
    /// sandbox has neither a slot nor a share of the limits.
    pub fn can_rest(&self) -> bool {
        self.seems_paused() && !self.is_unsaved()
    }

    /// When a sandbox that rests needs its task again: to be deleted, or to have its timeout
    /// started as soon as a daemon serves.
    pub fn due_at(&self) -> Option<Timestamp> {
        match self.paused_timeout() {
            PausedTimeout::Held => Some(Timestamp::UNIX_EPOCH),
            PausedTimeout::Off | PausedTimeout::Running => self.expires_at(),
        }
    }

    /// When a paused sandbox is deleted.
    pub fn expires_at(&self) -> Option<Timestamp> {
        let paused = self.paused.as_ref().filter(|_| self.seems_paused())?;
        let retained = self.spec.retention_seconds.map(i64::from).map(SignedDuration::from_secs);
        let timeout = (paused.timeout == PausedTimeout::Running).then_some(self.end_at);
        retained.map(|time| paused.at + time).into_iter().chain(timeout).min()
    }
}
