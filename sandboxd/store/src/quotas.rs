//! The quotas that an operator has set for teams.

use std::collections::BTreeMap;

use crate::error::Result;
use crate::sql::{Row, sql};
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

    fn column(self) -> &'static str {
        match self {
            Self::Sandboxes => "max_sandboxes",
            Self::Cpus => "max_cpus",
            Self::Memory => "max_memory_mib",
            Self::Storage => "max_storage_mib",
            Self::Variants => "max_variants",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct TeamRecord {
    pub id: TeamId,
    pub name: String,
    /// Those that are missing have their defaults.
    pub quotas: BTreeMap<Quota, u32>,
}

impl Store {
    /// In the order of their names.
    pub async fn teams(&self) -> Result<Vec<TeamRecord>> {
        self.readers.all(sql!("SELECT * FROM teams ORDER BY name"), decode).await
    }

    pub async fn teams_with_quotas(&self) -> Result<Vec<TeamRecord>> {
        let columns = Quota::ALL.map(Quota::column).join(", ");
        let sql = format!("SELECT * FROM teams WHERE COALESCE({columns}) IS NOT NULL");
        self.readers.all(sql!(sql), decode).await
    }

    /// Changes only the quotas that are given. With `None`, one goes back to its default.
    pub async fn set_quotas(&self, team: &TeamId, changes: &[(Quota, Option<u32>)]) -> Result<()> {
        let update = |(quota, limit): &(Quota, Option<u32>)| {
            sql!(format!("UPDATE teams SET {} = $2 WHERE id = $1", quota.column()), team, limit)
        };
        self.durable.transact(changes.iter().map(update).collect()).await.map(drop)
    }
}

fn decode(row: &Row) -> Result<TeamRecord> {
    let mut quotas = BTreeMap::new();
    for quota in Quota::ALL {
        quotas.extend(row.optional::<u32>(quota.column())?.map(|limit| (quota, limit)));
    }
    Ok(TeamRecord { id: row.get("id")?, name: row.get("name")?, quotas })
}
