//! The names that users have given to snapshots, and which snapshots and builds are in use.

use std::collections::{BTreeMap, HashSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::sql::{Json, Row, sql};
use crate::{Cursor, Store, TeamId, now};

/// Joins each name to its details, which those that an earlier release has given lack.
const WITH_DETAILS: &str = "snapshot_names AS names LEFT JOIN snapshot_details AS more \
    ON (more.team_id, more.name, more.tag, detailed_id) \
    = (names.team_id, names.name, names.tag, snapshot_id)";

#[derive(Clone, Debug, PartialEq)]
pub struct NamedSnapshot {
    pub team: TeamId,
    pub name: String,
    pub tag: String,
    pub snapshot_id: String,
    pub build_id: String,
    /// The sandbox that it was taken of, and that one's variables.
    pub sandbox_id: String,
    pub env: BTreeMap<String, String>,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
    pub details: SnapshotDetails,
}

/// This is stored as JSON.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SnapshotDetails {
    pub metadata: BTreeMap<String, String>,
    /// What its sandbox was created from.
    pub template_id: Option<String>,
    /// The pages and the disk clusters in which it differs from its template.
    pub bytes: Option<u64>,
    pub has_memory: Option<bool>,
}

#[derive(Clone, Debug, Default)]
pub struct SnapshotFilter {
    pub name: Option<String>,
    pub tag: Option<String>,
    pub sandbox_id: Option<String>,
    /// The last one of the page before, by [`NamedSnapshot::id`].
    pub after: Option<Cursor>,
    /// Whether to read their variables, which may be large.
    pub with_env: bool,
}

impl NamedSnapshot {
    /// As users see it.
    pub fn id(&self) -> String {
        format!("{}:{}", self.name, self.tag)
    }
}

impl Store {
    /// The snapshot's files must be synced before this. It takes the name from any that has it.
    pub async fn name_snapshot(&self, named: &NamedSnapshot) -> Result<()> {
        let NamedSnapshot {
            team,
            name,
            tag,
            snapshot_id,
            build_id,
            sandbox_id,
            env,
            created_at,
            ..
        } = named;
        let sql = "INSERT INTO snapshot_names (team_id, name, tag, snapshot_id, build_id, \
            sandbox_id, env, created_at) VALUES ($1, $2, $3, $4, $5, $6, $7, $8) \
            ON CONFLICT (team_id, name, tag) DO UPDATE SET snapshot_id = $4, build_id = $5, \
            sandbox_id = $6, env = $7, created_at = $8";
        let env = self.encrypt_json(env);
        let sql = sql!(sql, team, name, tag, snapshot_id, build_id, sandbox_id, env, created_at);
        let describe = "INSERT INTO snapshot_details VALUES ($1, $2, $3, $4, $5, $6) \
            ON CONFLICT (team_id, name, tag) DO UPDATE SET detailed_id = $4, details = $5, \
            expires_at = $6";
        let describe =
            sql!(describe, team, name, tag, snapshot_id, Json(&named.details), named.expires_at);
        self.durable.transact(vec![sql, describe]).await.map(drop)
    }

    /// Removes the names that have expired, and returns the teams that had any.
    pub async fn unname_expired(&self) -> Result<HashSet<TeamId>> {
        let (expired, now) = (format!("FROM {WITH_DETAILS} WHERE expires_at <= $1"), now());
        let teams = format!("SELECT DISTINCT names.team_id AS id {expired}");
        let teams: HashSet<_> = self.readers.ids(sql!(teams, now)).await?;
        if !teams.is_empty() {
            // With its time, a name that is given again meanwhile is another one.
            let sql = format!(
                "DELETE FROM snapshot_names WHERE (team_id, name, tag, created_at) IN \
                 (SELECT names.team_id, names.name, names.tag, created_at {expired})"
            );
            self.durable.run(sql!(sql, now)).await?;
        }
        Ok(teams)
    }

    /// Removes a name. With no tag, it removes all of its tags. Returns false if there was none.
    pub async fn unname_snapshots(
        &self,
        team: &TeamId,
        name: &str,
        tag: Option<&str>,
    ) -> Result<bool> {
        let sql = "DELETE FROM snapshot_names WHERE team_id = $1 AND name = $2 \
            AND tag = COALESCE($3, tag)";
        Ok(self.durable.run(sql!(sql, team, name, tag)).await? > 0)
    }

    /// Newest first. Those that have expired are left out.
    pub async fn snapshots(
        &self,
        team: &TeamId,
        filter: &SnapshotFilter,
        limit: u32,
    ) -> Result<Vec<NamedSnapshot>> {
        let env = if filter.with_env { "env" } else { "'{}' AS env" };
        let sql = format!(
            "SELECT names.team_id, names.name, names.tag, snapshot_id, build_id, sandbox_id, \
             created_at, expires_at, details, {env} FROM {WITH_DETAILS} WHERE names.team_id = $1 \
             AND (expires_at IS NULL OR expires_at > $2)"
        );
        let mut sql = sql!(sql, team, now());
        for (column, value) in
            [("name", &filter.name), ("tag", &filter.tag), ("sandbox_id", &filter.sandbox_id)]
        {
            if let Some(value) = value {
                sql.push(&format!(" AND names.{column} = "), value);
            }
        }
        let id = "names.name || ':' || names.tag";
        if let Some(last) = &filter.after {
            sql.push(&format!(" AND (created_at, {id}) < ("), last.started_at);
            sql.push(", ", &last.id).text += ")";
        }
        sql.push(&format!(" ORDER BY created_at DESC, {id} DESC LIMIT "), limit);
        self.readers.all(sql, |row| decode(self, row)).await
    }

    /// A team's named snapshots and paused sandboxes, together.
    pub async fn count_stored(&self, team: &TeamId) -> Result<u32> {
        let sql = if self.readers.is_remote {
            "SELECT COALESCE(SUM(stored), 0)::BIGINT AS count FROM team_counts WHERE team_id = $1"
        } else {
            "SELECT (SELECT COUNT(*) FROM snapshot_names WHERE team_id = $1) + \
             (SELECT COUNT(*) FROM sandboxes WHERE team_id = $1 AND ended_at IS NULL \
             AND paused IS NOT NULL) AS count"
        };
        self.readers.count(sql!(sql, team)).await
    }

    /// Of these snapshots, the ones that this node must keep. In a cluster, names and steps don't
    /// count here, because the node's replicas say which of their snapshots it keeps.
    pub async fn snapshots_in_use(&self, among: &[String]) -> Result<HashSet<String>> {
        // On SQLite all rows are this node's, so the index alone has the answer.
        let node = if self.readers.is_remote { "AND node = $1" } else { "" };
        let given = self.values_of("$2");
        let sql = format!(
            "SELECT value AS id FROM {given} \
             WHERE EXISTS (SELECT 1 FROM sandboxes WHERE snapshot_id = value {node}) \
             OR $1 = '' AND EXISTS (SELECT 1 FROM snapshot_names WHERE snapshot_id = value) \
             OR $1 = '' AND EXISTS (SELECT 1 FROM sandbox_steps WHERE snapshot_id = value) \
             OR value IN (SELECT id FROM build_cache WHERE node = $1)"
        );
        self.readers.ids(sql!(sql, self.node(), Json(among))).await
    }

    /// The templates that those snapshots and this node's sandboxes are based on.
    pub async fn builds_needed(&self) -> Result<HashSet<String>> {
        // Each step goes from one build to the next in an index, past all the rows between.
        let distinct = |name, rows: &str| {
            let first = format!("SELECT MIN(build_id) FROM {rows}");
            format!(
                "{name} (build) AS ({first} UNION ALL \
                 SELECT ({first} AND build_id > build) FROM {name} WHERE build IS NOT NULL)"
            )
        };
        let index = self.using("sandboxes_node");
        let sql = format!(
            "WITH RECURSIVE {}, {}, {} SELECT build AS id FROM of_names WHERE build IS NOT NULL \
             UNION SELECT build FROM of_steps WHERE build IS NOT NULL \
             UNION SELECT build FROM of_sandboxes WHERE build IS NOT NULL",
            distinct("of_names", "snapshot_names WHERE $1 = ''"),
            distinct("of_steps", "sandbox_steps WHERE $1 = '' AND build_id IS NOT NULL"),
            distinct(
                "of_sandboxes",
                &format!("sandboxes {index} WHERE node = $1 AND ended_at IS NULL")
            ),
        );
        self.readers.ids(sql!(sql, self.node())).await
    }
}

fn decode(store: &Store, row: &Row) -> Result<NamedSnapshot> {
    Ok(NamedSnapshot {
        team: row.get("team_id")?,
        name: row.get("name")?,
        tag: row.get("tag")?,
        snapshot_id: row.get("snapshot_id")?,
        build_id: row.get("build_id")?,
        sandbox_id: row.get("sandbox_id")?,
        env: store.decrypt_json(row, "env")?,
        created_at: row.get("created_at")?,
        expires_at: row.optional("expires_at")?,
        details: row.optional("details")?.map(|Json(details)| details).unwrap_or_default(),
    })
}
