//! Teams' volumes.

use std::collections::HashMap;

use jiff::Timestamp;

use crate::error::Result;
use crate::sql::{Row, sql};
use crate::{Store, TeamId, now};

const USERS: &str =
    "SELECT id FROM sandboxes WHERE team_id = $1 AND ended_at IS NULL AND lifecycle LIKE $2";

#[derive(Clone, Debug, PartialEq)]
pub struct VolumeRecord {
    pub id: String,
    pub team: TeamId,
    pub name: String,
    pub bytes: u64,
    /// Once a frozen volume has its image.
    pub image_bytes: Option<u64>,
    pub is_frozen: bool,
    pub created_at: Timestamp,
}

impl VolumeRecord {
    pub fn stored_bytes(&self) -> u64 {
        self.bytes + self.image_bytes.unwrap_or(0)
    }
}

impl Store {
    /// Returns false if the team has a volume of that name, or has `most` of them.
    pub async fn insert_volume(&self, volume: &VolumeRecord, most: u32) -> Result<bool> {
        let sql = "INSERT INTO volumes (id, team_id, name, bytes, is_frozen, created_at) \
            SELECT $1, $2, $3, 0, FALSE, $4 \
            WHERE (SELECT COUNT(name) FROM volumes WHERE team_id = $2) < $5 ON CONFLICT DO NOTHING";
        let sql = sql!(sql, volume.id, volume.team, volume.name, volume.created_at, most);
        Ok(self.durable.run(sql).await? > 0)
    }

    pub async fn volume(&self, id: &str) -> Result<Option<VolumeRecord>> {
        let sql = "SELECT * FROM volumes WHERE id = $1 AND name IS NOT NULL";
        self.readers.one(sql!(sql, id), decode).await
    }

    pub async fn volume_named(&self, team: &TeamId, name: &str) -> Result<Option<VolumeRecord>> {
        let sql = "SELECT * FROM volumes WHERE team_id = $1 AND name = $2";
        self.readers.one(sql!(sql, team, name), decode).await
    }

    /// In the order of their names.
    pub async fn volumes(&self, team: &TeamId) -> Result<Vec<VolumeRecord>> {
        let sql = "SELECT * FROM volumes WHERE team_id = $1 AND name IS NOT NULL ORDER BY name";
        self.readers.all(sql!(sql, team), decode).await
    }

    /// Some of the running and paused sandboxes that mount it.
    pub async fn sandboxes_with_volume(&self, volume: &VolumeRecord) -> Result<Vec<String>> {
        let sql = format!("{USERS} ORDER BY id LIMIT 3");
        self.readers.ids(sql!(sql, volume.team, mount_pattern(volume))).await
    }

    /// It adds them to `size`, if that is given, and else to what it had.
    pub async fn add_volume_bytes(&self, id: &str, size: Option<i64>, growth: i64) -> Result<()> {
        let sql = "UPDATE volumes SET bytes = CASE WHEN COALESCE($2, bytes) + $3 > 0 \
            THEN COALESCE($2, bytes) + $3 ELSE 0 END WHERE id = $1";
        self.quick.run(sql!(sql, id, size, growth)).await.map(drop)
    }

    /// What each team's volumes take, with those that are still being deleted.
    pub async fn stored_in_volumes(&self) -> Result<HashMap<TeamId, u64>> {
        let sql = "SELECT team_id, CAST(SUM(bytes + COALESCE(image_bytes, 0)) AS BIGINT) AS bytes \
            FROM volumes GROUP BY team_id";
        self.by_team(sql!(sql), |row| row.get("bytes")).await
    }

    /// A volume that has its image stays frozen.
    pub async fn set_volume_frozen(&self, id: &str, is_frozen: bool) -> Result<()> {
        let sql = "UPDATE volumes SET is_frozen = $2 WHERE id = $1 AND image_bytes IS NULL";
        self.durable.run(sql!(sql, id, is_frozen)).await.map(drop)
    }

    /// The image must be on disk, and synced, before this.
    pub async fn set_volume_image(&self, id: &str, bytes: u64) -> Result<()> {
        let sql = "UPDATE volumes SET is_frozen = TRUE, image_bytes = $2 WHERE id = $1";
        self.durable.run(sql!(sql, id, bytes)).await.map(drop)
    }

    /// Returns false if a sandbox mounts it.
    pub async fn mark_volume_deleted(&self, volume: &VolumeRecord) -> Result<bool> {
        let sql = format!(
            "UPDATE volumes SET name = NULL, deleted_at = $4 WHERE id = $3 AND NOT EXISTS ({USERS})"
        );
        let sql = sql!(sql, volume.team, mount_pattern(volume), volume.id, now());
        Ok(self.durable.run(sql).await? > 0)
    }

    /// The ids of those whose files may still exist.
    pub async fn volumes_deleted_before(&self, time: Timestamp) -> Result<Vec<String>> {
        self.readers.ids(sql!("SELECT id FROM volumes WHERE deleted_at < $1", time)).await
    }

    pub async fn forget_volume(&self, id: &str) -> Result<()> {
        let sql = "DELETE FROM volumes WHERE id = $1 AND name IS NULL";
        self.quick.run(sql!(sql, id)).await.map(drop)
    }
}

fn mount_pattern(volume: &VolumeRecord) -> String {
    format!("%\"id\":\"{}\"%", volume.id)
}

fn decode(row: &Row) -> Result<VolumeRecord> {
    Ok(VolumeRecord {
        id: row.get("id")?,
        team: row.get("team_id")?,
        name: row.get("name")?,
        bytes: row.get("bytes")?,
        image_bytes: row.optional("image_bytes")?,
        is_frozen: row.get("is_frozen")?,
        created_at: row.get("created_at")?,
    })
}
