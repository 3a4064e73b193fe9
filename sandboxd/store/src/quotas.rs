//! The quotas that an operator has set for teams.

use crate::error::Result;
use crate::sql::sql;
use crate::{Store, TeamId};

/// One of the things of which a team may have only so much.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Quota {
    Sandboxes,
    Cpus,
    /// This and storage are in MiB.
    Memory,
    Storage,
    Variants,
}

impl Quota {
    pub const ALL: [Self; 5] =
        [Self::Sandboxes, Self::Cpus, Self::Memory, Self::Storage, Self::Variants];

    /// As in the flags of `sandboxd team set`, and in metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sandboxes => "sandboxes",
            Self::Cpus => "cpus",
            Self::Memory => "memory",
            Self::Storage => "storage",
            Self::Variants => "variants",
        }
    }

    pub(crate) fn column(self) -> &'static str {
        match self {
            Self::Sandboxes => "max_sandboxes",
            Self::Cpus => "max_cpus",
            Self::Memory => "max_memory_mib",
            Self::Storage => "max_storage_mib",
            Self::Variants => "max_variants",
        }
    }
}

impl Store {
    /// Changes only the quotas that are given. With `None`, one goes back to its default.
    pub async fn set_quotas(&self, team: &TeamId, changes: &[(Quota, Option<u32>)]) -> Result<()> {
        let update = |(quota, limit): &(Quota, Option<u32>)| {
            sql!(format!("UPDATE teams SET {} = $2 WHERE id = $1", quota.column()), team, limit)
        };
        self.durable.transact(changes.iter().map(update).collect()).await.map(drop)
    }
}
