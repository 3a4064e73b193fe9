//! The sections of the config file that several parts of the daemon read.
//! `packaging/config.toml` explains each key.

use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::time::Duration;

use anyhow::{Result, ensure};
use sandboxd_oci::Mirrors;
use sandboxd_snapshot::{Memory, Root, TierSettings};
use sandboxd_store::Quota;
use serde::Deserialize;

/// Converts a setting whose name ends in `_seconds`.
pub fn seconds(count: impl Into<u32>) -> Duration {
    Duration::from_secs(count.into().into())
}

/// The shape of the `base` template.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct BaseSettings {
    /// The default is 2, or 1 on an emulated CPU.
    pub cpus: Option<u32>,
    pub memory_mib: u32,
    pub disk_mib: u32,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StartSettings {
    pub restore: Memory,
    pub root: Root,
    pub prefetch: bool,
    pub standbys: usize,
    /// The most standbys of all templates together, not counting stock templates in their own size.
    pub other_standbys: usize,
    /// A template that nobody has used for this long loses its standbys.
    pub standby_idle_seconds: u32,
    pub spare_slots: usize,
    pub timeout_seconds: NonZeroU32,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PauseSettings {
    pub idle_seconds: Option<NonZeroU32>,
    /// The default for sandboxes whose create gives none.
    pub retention_seconds: Option<NonZeroU32>,
    pub compress_after_seconds: NonZeroU32,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SleepSettings {
    pub enabled: bool,
    /// Without this, sandboxes sleep only when memory is low.
    pub idle_seconds: Option<f64>,
}

impl Default for SleepSettings {
    fn default() -> Self {
        Self { enabled: true, idle_seconds: None }
    }
}

impl SleepSettings {
    pub fn idle(&self) -> Option<Duration> {
        Duration::try_from_secs_f64(self.idle_seconds?).ok()
    }

    pub fn check(&self) -> Result<()> {
        ensure!(
            self.idle().is_some() == self.idle_seconds.is_some(),
            "sleep.idle_seconds must be a number of seconds, from 0 up"
        );
        ensure!(self.enabled || self.idle().is_none(), "sleep.idle_seconds needs sleep.enabled");
        Ok(())
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PoolSettings {
    /// Fastest first.
    pub tiers: Vec<TierSettings>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub sandboxes: u32,
    /// These five hold for a team that has no quota of its own.
    pub sandboxes_per_team: u32,
    pub cpus_per_team: Option<u32>,
    pub memory_mib_per_team: Option<u32>,
    /// With none, a team gets a share of what the data folder has to spare.
    pub storage_mib_per_team: Option<u32>,
    pub variants_per_team: u32,
    /// Named snapshots and paused sandboxes, together.
    pub snapshots_per_team: u32,
    /// How many checkpoints one sandbox's history keeps, and how much they store beyond the largest.
    pub history_checkpoints: NonZeroU16,
    pub history_mib: u32,
    /// The largest sandbox that a create may ask for, and how many sizes are kept built.
    pub max_cpus: u32,
    pub max_memory_mib: u32,
    pub variants: usize,
    /// How many times the host's memory the guests' sizes may add up to. By default, they may
    /// add up to what memory and the data folder can hold.
    pub memory_overcommit: Option<f64>,
    /// The governor keeps this much available.
    pub memory_reserve_mib: u32,
    /// No sandbox starts while the data folder has less free.
    pub disk_reserve_mib: u32,
    pub concurrent_starts: NonZeroUsize,
    pub queued_starts: usize,
    pub queue_seconds: u32,
    pub max_timeout_seconds: u32,
    /// A VMM that takes this long to answer is killed.
    pub hung_seconds: NonZeroU32,
}

/// For users' templates.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct BuildSettings {
    pub concurrent: NonZeroU16,
    /// Builds that are running or waiting to, for each team.
    pub queued_per_team: u32,
    /// Templates and tags, together.
    pub names_per_team: u32,
    pub timeout_seconds: NonZeroU32,
    pub ready_seconds: NonZeroU32,
    pub max_upload_mib: u32,
    /// These two hold for an image, and for what a build adds to it.
    pub max_unpacked_mib: u32,
    pub max_files: u32,
    pub max_disk_mib: u32,
    /// For each team.
    pub cache_mib: u32,
    pub cache_days: u16,
    pub mirrors: Mirrors,
    /// The operator's logins to registries, and the names of the teams that pull with them.
    pub docker_config: Option<std::path::PathBuf>,
    pub docker_config_teams: Vec<String>,
    /// Variables for all teams' steps, such as a proxy's or a package mirror's address.
    pub env: std::collections::BTreeMap<String, String>,
    /// The certificates that steps trust, in place of their images' own.
    pub ca_file: Option<std::path::PathBuf>,
    /// A line of `sources.list`.
    pub buildah_source: String,
    /// Whether steps run in containers, whatever sandboxes run in.
    pub in_containers: bool,
}

impl Default for BuildSettings {
    fn default() -> Self {
        Self {
            concurrent: NonZeroU16::new(2).expect("not zero"),
            queued_per_team: 32,
            names_per_team: 10_000,
            timeout_seconds: MINUTE.saturating_mul(MINUTE),
            ready_seconds: NonZeroU32::new(600).expect("not zero"),
            max_upload_mib: 10_240,
            max_unpacked_mib: 20_480,
            max_files: 2_000_000,
            max_disk_mib: 102_400,
            cache_mib: 51_200,
            cache_days: 30,
            mirrors: Mirrors::default(),
            docker_config: None,
            docker_config_teams: Vec::new(),
            env: Default::default(),
            ca_file: None,
            buildah_source: "deb http://deb.debian.org/debian forky main".into(),
            in_containers: false,
        }
    }
}

impl Default for BaseSettings {
    fn default() -> Self {
        Self { cpus: None, memory_mib: 512, disk_mib: 10_240 }
    }
}

const MINUTE: NonZeroU32 = NonZeroU32::new(60).expect("not zero");

impl Default for StartSettings {
    fn default() -> Self {
        Self {
            restore: Memory::Mmap,
            root: Root::Pmem,
            prefetch: true,
            standbys: 2,
            other_standbys: 16,
            standby_idle_seconds: 600,
            spare_slots: 16,
            timeout_seconds: MINUTE,
        }
    }
}

impl Default for PauseSettings {
    fn default() -> Self {
        Self {
            idle_seconds: None,
            retention_seconds: None,
            compress_after_seconds: MINUTE.saturating_mul(MINUTE),
        }
    }
}

impl Default for Limits {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
        Self {
            sandboxes: 1000,
            sandboxes_per_team: 1000,
            cpus_per_team: None,
            memory_mib_per_team: None,
            storage_mib_per_team: None,
            variants_per_team: 16,
            snapshots_per_team: 100_000,
            history_checkpoints: const { NonZeroU16::new(100).unwrap() },
            history_mib: 4096,
            max_cpus: 8,
            max_memory_mib: 8192,
            variants: 32,
            memory_overcommit: None,
            memory_reserve_mib: 256,
            disk_reserve_mib: 1024,
            concurrent_starts: cores.saturating_add(cores.get()),
            queued_starts: 128,
            queue_seconds: 20,
            max_timeout_seconds: 30 * 24 * 3600,
            hung_seconds: MINUTE,
        }
    }
}

impl BaseSettings {
    pub fn check(&self) -> Result<()> {
        let Self { cpus, memory_mib, disk_mib } = *self;
        ensure!(cpus.is_none_or(|cpus| (1..=64).contains(&cpus)), "base.cpus must be from 1 to 64");
        ensure!(
            (256..=262_144).contains(&memory_mib) && memory_mib % 2 == 0,
            "base.memory_mib must be an even number from 256 to 262144"
        );
        ensure!((64..=4_194_304).contains(&disk_mib), "base.disk_mib must be from 64 to 4194304");
        Ok(())
    }
}

impl PauseSettings {
    pub fn check(&self, start: &StartSettings) -> Result<()> {
        ensure!(
            start.restore == Memory::Mmap || self.idle_seconds.is_none(),
            "pause.idle_seconds needs start.restore = \"mmap\""
        );
        Ok(())
    }
}

impl Limits {
    pub fn default_quota(&self, quota: Quota) -> Option<u32> {
        match quota {
            Quota::Sandboxes => Some(self.sandboxes_per_team),
            Quota::Cpus => self.cpus_per_team,
            Quota::Memory => self.memory_mib_per_team,
            Quota::Storage => self.storage_mib_per_team,
            Quota::Variants => Some(self.variants_per_team),
        }
    }

    /// The key that has a quota's default.
    pub fn setting_of(quota: Quota) -> &'static str {
        match quota {
            Quota::Sandboxes => "sandboxes_per_team",
            Quota::Cpus => "cpus_per_team",
            Quota::Memory => "memory_mib_per_team",
            Quota::Storage => "storage_mib_per_team",
            Quota::Variants => "variants_per_team",
        }
    }

    pub fn check(&self) -> Result<()> {
        ensure!(
            self.max_cpus <= 64 && self.max_memory_mib <= 262_144,
            "limits.max_cpus may be at most 64, and limits.max_memory_mib at most 262144"
        );
        ensure!(
            self.memory_overcommit.is_none_or(|factor| factor > 0.0),
            "limits.memory_overcommit must be above 0"
        );
        Ok(())
    }
}

impl BuildSettings {
    pub fn check(&self) -> Result<()> {
        ensure!(
            self.max_upload_mib <= self.cache_mib,
            "builds.max_upload_mib may be at most builds.cache_mib"
        );
        Ok(())
    }
}
