//! Teams, and their suspension and removal.

use std::collections::BTreeMap;

use crate::error::Result;
use crate::sql::{Row, sql};
use crate::{Quota, Store, TeamId};

#[derive(Clone, Debug, PartialEq)]
pub struct TeamRecord {
    pub id: TeamId,
    pub name: String,
    pub state: TeamState,
    pub has_removed_key: bool,
    /// Those that are missing have their defaults.
    pub quotas: BTreeMap<Quota, u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TeamState {
    Active,
    /// Its keys and its sandboxes' ports are refused, and its sandboxes are paused.
    Suspended,
    /// Its row stays until the daemons have ended its sandboxes.
    Removed,
}

impl TeamState {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Active => "active",
            Self::Suspended => "suspended",
            Self::Removed => "removed",
        }
    }
}

impl Store {
    /// In the order of their names.
    pub async fn teams(&self) -> Result<Vec<TeamRecord>> {
        self.readers.all(sql!("SELECT * FROM teams ORDER BY name"), decode).await
    }

    pub async fn team_named(&self, name: &str) -> Result<Option<TeamRecord>> {
        let sql = sql!("SELECT * FROM teams WHERE name = $1", name.to_ascii_lowercase());
        self.readers.one(sql, decode).await
    }

    pub async fn teams_with_quotas(&self) -> Result<Vec<TeamRecord>> {
        let columns = Quota::ALL.map(Quota::column).join(", ");
        let sql = format!("SELECT * FROM teams WHERE COALESCE({columns}) IS NOT NULL");
        self.readers.all(sql!(sql), decode).await
    }

    pub async fn inactive_teams(&self) -> Result<Vec<TeamRecord>> {
        self.readers.all(sql!("SELECT * FROM teams WHERE state <> 'active'"), decode).await
    }

    /// The teams that have a sandbox whose id starts like this. A sandbox that has ended counts
    /// only by its whole id.
    pub async fn teams_of_sandbox(&self, prefix: &str) -> Result<Vec<TeamRecord>> {
        let sql = "SELECT * FROM teams WHERE id IN (SELECT team_id FROM sandboxes \
            WHERE ended_at IS NULL AND SUBSTR(id, 1, LENGTH($1)) = $1 \
            UNION SELECT team_id FROM sandboxes WHERE id = $1) \
            OR EXISTS (SELECT 1 FROM events WHERE team_id = teams.id AND sandbox_id = $1 AND $1 <> '') \
            ORDER BY name";
        self.readers.all(sql!(sql, prefix), decode).await
    }

    /// A removal takes the team's keys at once, and can't be undone. Returns false for a team that
    /// has been removed.
    pub async fn set_team_state(&self, team: &TeamId, state: TeamState) -> Result<bool> {
        let set = "UPDATE teams SET state = $2, changes = changes + 1 \
            WHERE id = $1 AND state <> 'removed'";
        let mut statements = vec![sql!(set, team, state.as_str())];
        if state == TeamState::Removed {
            statements.push(sql!("DELETE FROM api_keys WHERE team_id = $1", team));
        }
        Ok(self.durable.transact(statements).await?[0] > 0)
    }

    /// Some of this node's sandboxes of the team, running or paused.
    pub async fn own_sandboxes_of(&self, team: &TeamId, limit: u32) -> Result<Vec<String>> {
        let sql = "SELECT id FROM sandboxes WHERE team_id = $1 AND node = $2 \
            AND ended_at IS NULL LIMIT $3";
        self.readers.ids(sql!(sql, team, self.node(), limit)).await
    }

    /// Deletes all rows of a removed team, unless it still has a sandbox. Says whether it has.
    pub async fn purge_team(&self, team: &TeamId) -> Result<bool> {
        let live = "SELECT id FROM sandboxes WHERE team_id = $1 AND ended_at IS NULL LIMIT 1";
        if self.readers.id::<String>(sql!(live, team)).await?.is_some() {
            return Ok(false);
        }
        // If a sandbox has come since, its reference to the team makes all of this fail.
        let ended = "DELETE FROM sandboxes WHERE team_id = $1 AND ended_at IS NOT NULL";
        let tables = [
            "snapshot_names",
            "user_templates",
            "build_cache",
            "team_storage",
            "events",
            "team_usage",
        ];
        let authority = format!("egress ca {}", team.as_str());
        let volumes = "UPDATE volumes SET name = NULL, deleted_at = 0 WHERE team_id = $1";
        let mut statements = vec![sql!(ended, team), sql!(volumes, team)];
        statements
            .extend(tables.map(|it| sql!(format!("DELETE FROM {it} WHERE team_id = $1"), team)));
        statements.push(sql!("DELETE FROM secrets WHERE name = $1", authority));
        statements.push(sql!("DELETE FROM teams WHERE id = $1", team));
        self.durable.transact(statements).await.map(|_| true)
    }
}

fn decode(row: &Row) -> Result<TeamRecord> {
    let mut quotas = BTreeMap::new();
    for quota in Quota::ALL {
        quotas.extend(row.optional::<u32>(quota.column())?.map(|limit| (quota, limit)));
    }
    let state = match &*row.get::<String>("state")? {
        "active" => TeamState::Active,
        "removed" => TeamState::Removed,
        _ => TeamState::Suspended,
    };
    let (id, name) = (row.get("id")?, row.get("name")?);
    Ok(TeamRecord { id, name, state, has_removed_key: row.get("has_removed_key")?, quotas })
}
