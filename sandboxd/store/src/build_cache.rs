//! Each team's uploads, pulled images and finished steps.

use std::collections::HashSet;

use anyhow::Result;
use jiff::Timestamp;

use crate::{Store, TeamId, now};

impl Store {
    /// The id of what is kept under this key. It counts as a use.
    pub async fn cached(&self, team: &TeamId, key: &str) -> Result<Option<String>> {
        let query = sqlx::query_scalar(
            "UPDATE build_cache SET used_at = $3 WHERE team_id = $1 AND key = $2 RETURNING id",
        );
        Ok(query
            .bind(team)
            .bind(key)
            .bind(now().as_microsecond())
            .fetch_all(&self.quick)
            .await?
            .pop())
    }

    /// The file or the snapshot must be synced before this.
    pub async fn cache(&self, team: &TeamId, key: &str, id: &str, bytes: u64) -> Result<()> {
        let sql = "INSERT INTO build_cache (team_id, key, id, bytes, used_at) \
            VALUES ($1, $2, $3, $4, $5) ON CONFLICT (team_id, key) \
            DO UPDATE SET id = $3, bytes = $4, used_at = $5";
        sqlx::query(sql)
            .bind(team)
            .bind(key)
            .bind(id)
            .bind(i64::try_from(bytes)?)
            .bind(now().as_microsecond())
            .execute(&self.durable)
            .await?;
        Ok(())
    }

    /// Leaves each team what it has used last, up to so many bytes. Returns the ids that are left.
    pub async fn trim_cache(&self, used_since: Timestamp, bytes: u64) -> Result<HashSet<String>> {
        let sql = "DELETE FROM build_cache WHERE used_at < $1 OR id IN (SELECT id FROM \
            (SELECT id, SUM(bytes) OVER (PARTITION BY team_id \
            ORDER BY used_at DESC) AS total FROM build_cache) AS sums WHERE total > $2)";
        sqlx::query(sql)
            .bind(used_since.as_microsecond())
            .bind(i64::try_from(bytes)?)
            .execute(&self.durable)
            .await?;
        self.ids("SELECT id FROM build_cache").await
    }

    pub async fn empty_cache(&self, team: &TeamId) -> Result<()> {
        sqlx::query("DELETE FROM build_cache WHERE team_id = $1")
            .bind(team)
            .execute(&self.durable)
            .await?;
        Ok(())
    }
}
