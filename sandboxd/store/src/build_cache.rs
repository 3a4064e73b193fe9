//! Each team's uploads, pulled images and finished steps, on the node that has them.

use std::collections::HashSet;

use jiff::Timestamp;

use crate::error::Result;
use crate::sql::sql;
use crate::{Store, TeamId, now};

impl Store {
    /// The id of what is kept under this key. It counts as a use.
    pub async fn cached(&self, team: &TeamId, key: &str) -> Result<Option<String>> {
        let sql = "UPDATE build_cache SET used_at = $4 \
            WHERE node = $1 AND team_id = $2 AND key = $3 RETURNING id";
        self.quick.id(sql!(sql, self.node(), team, key, now())).await
    }

    /// The file or the snapshot must be synced before this.
    pub async fn cache(&self, team: &TeamId, key: &str, id: &str, bytes: u64) -> Result<()> {
        let sql = "INSERT INTO build_cache (node, team_id, key, id, bytes, used_at) \
            VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (node, team_id, key) \
            DO UPDATE SET id = $4, bytes = $5, used_at = $6";
        self.durable.run(sql!(sql, self.node(), team, key, id, bytes, now())).await.map(drop)
    }

    /// Keeps each team's most recently used entries, up to `bytes`. Returns the ids that are left.
    pub async fn trim_cache(&self, used_since: Timestamp, bytes: u64) -> Result<HashSet<String>> {
        let sql = "DELETE FROM build_cache WHERE node = $1 AND (used_at < $2 OR id IN \
            (SELECT id FROM (SELECT id, SUM(bytes) OVER (PARTITION BY team_id \
            ORDER BY used_at DESC) AS total FROM build_cache WHERE node = $1) AS sums \
            WHERE total > $3))";
        self.durable.run(sql!(sql, self.node(), used_since, bytes)).await?;
        self.readers.ids(sql!("SELECT id FROM build_cache WHERE node = $1", self.node())).await
    }

    /// Empties a team's cache on every node, and lets go of its replaced builds.
    pub async fn empty_cache(&self, team: &TeamId) -> Result<()> {
        let statements = vec![
            sql!("DELETE FROM build_cache WHERE team_id = $1", team),
            sql!("DELETE FROM template_tags WHERE team_id = $1 AND tag LIKE '#%'", team),
        ];
        self.durable.transact(statements).await.map(drop)
    }
}
