//! The names that users have given to snapshots, and which snapshots and builds are in use.

use std::collections::{BTreeMap, HashSet};

use anyhow::Result;
use jiff::Timestamp;
use sqlx::sqlite::SqliteRow;
use sqlx::types::Json;
use sqlx::{QueryBuilder, Row};

use crate::{Cursor, Store, TeamId, time};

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
}

#[derive(Clone, Debug, Default)]
pub struct SnapshotFilter {
    pub name: Option<String>,
    pub tag: Option<String>,
    pub sandbox_id: Option<String>,
    /// The last one of the page before, by [`NamedSnapshot::id`].
    pub after: Option<Cursor>,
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
        sqlx::query(
            "INSERT INTO snapshot_names (team_id, name, tag, snapshot_id, build_id, sandbox_id, \
             env, created_at) VALUES ($1, $2, $3, $4, $5, $6, $7, $8) \
             ON CONFLICT (team_id, name, tag) \
             DO UPDATE SET snapshot_id = $4, build_id = $5, sandbox_id = $6, env = $7, \
             created_at = $8",
        )
        .bind(&named.team)
        .bind(&named.name)
        .bind(&named.tag)
        .bind(&named.snapshot_id)
        .bind(&named.build_id)
        .bind(&named.sandbox_id)
        .bind(Json(&named.env))
        .bind(named.created_at.as_microsecond())
        .execute(&self.durable)
        .await?;
        Ok(())
    }

    /// With no tag, all of that name. False if there was none.
    pub async fn unname_snapshots(
        &self,
        team: &TeamId,
        name: &str,
        tag: Option<&str>,
    ) -> Result<bool> {
        let sql = "DELETE FROM snapshot_names WHERE team_id = $1 AND name = $2 \
            AND tag = COALESCE($3, tag)";
        Ok(sqlx::query(sql)
            .bind(team)
            .bind(name)
            .bind(tag)
            .execute(&self.durable)
            .await?
            .rows_affected()
            > 0)
    }

    /// Newest first.
    pub async fn snapshots(
        &self,
        team: &TeamId,
        filter: &SnapshotFilter,
        limit: u32,
    ) -> Result<Vec<NamedSnapshot>> {
        let mut query = QueryBuilder::new("SELECT * FROM snapshot_names WHERE team_id = ");
        query.push_bind(team);
        for (column, value) in
            [("name", &filter.name), ("tag", &filter.tag), ("sandbox_id", &filter.sandbox_id)]
        {
            if let Some(value) = value {
                query.push(format_args!(" AND {column} = ")).push_bind(value);
            }
        }
        if let Some(last) = &filter.after {
            query
                .push(" AND (created_at, name || ':' || tag) < (")
                .push_bind(last.started_at.as_microsecond());
            query.push(", ").push_bind(&last.id).push(")");
        }
        query.push(" ORDER BY created_at DESC, name || ':' || tag DESC LIMIT ").push_bind(limit);
        query.build().fetch_all(&self.readers).await?.iter().map(decode).collect()
    }

    /// A team's named snapshots and paused sandboxes, together.
    pub async fn count_stored(&self, team: &TeamId) -> Result<u32> {
        let sql = "SELECT (SELECT COUNT(*) FROM snapshot_names WHERE team_id = $1) + \
            (SELECT COUNT(*) FROM sandboxes WHERE team_id = $1 AND ended_at IS NULL \
            AND paused IS NOT NULL)";
        Ok(sqlx::query_scalar(sql).bind(team).fetch_one(&self.readers).await?)
    }

    pub async fn snapshots_in_use(&self) -> Result<HashSet<String>> {
        self.ids(
            "SELECT snapshot_id FROM snapshot_names UNION SELECT snapshot_id FROM sandboxes \
            WHERE snapshot_id IS NOT NULL UNION SELECT id FROM build_cache",
        )
        .await
    }

    /// Those that a sandbox or a snapshot differs from.
    pub async fn builds_needed(&self) -> Result<HashSet<String>> {
        self.ids(
            "SELECT build_id FROM snapshot_names UNION SELECT build_id FROM sandboxes \
             WHERE ended_at IS NULL",
        )
        .await
    }

    pub(crate) async fn ids(&self, sql: &'static str) -> Result<HashSet<String>> {
        Ok(sqlx::query_scalar(sql).fetch_all(&self.readers).await?.into_iter().collect())
    }
}

fn decode(row: &SqliteRow) -> Result<NamedSnapshot> {
    Ok(NamedSnapshot {
        team: row.try_get("team_id")?,
        name: row.try_get("name")?,
        tag: row.try_get("tag")?,
        snapshot_id: row.try_get("snapshot_id")?,
        build_id: row.try_get("build_id")?,
        sandbox_id: row.try_get("sandbox_id")?,
        env: row.try_get::<Json<_>, _>("env")?.0,
        created_at: time(row, "created_at")?,
    })
}
