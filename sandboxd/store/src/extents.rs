//! Allocates the space of a memory device that several hosts share. It needs PostgreSQL.
//!
//! ```text
//!  free -- allocate --> being written by its one user -- finish --> read-only, with any users
//!    ^------------------------- its last user releases it, or is removed ----------'
//! ```

use std::ops::Range;
use std::time::Duration;

use crate::error::Result;
use crate::sql::{NOW, Row, Sql, sql};
use crate::{Store, random_hex};

/// A node that has been removed or replaced may only be stuck, so for this long, nobody else reuses
/// an extent that it has not finished.
const LONGEST_WRITE: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Debug, PartialEq)]
pub struct Extent {
    pub id: String,
    pub start: u64,
    pub bytes: u64,
    pub file: String,
    pub is_written: bool,
    /// Whether one of this node's artifacts has the file.
    pub is_needed: bool,
}

fn lock(device: &str) -> Sql {
    sql!("SELECT pg_advisory_xact_lock(hashtext('sandboxd device'), hashtext($1))", device)
}

impl Store {
    /// Makes this node a user of the file's extent, if that has been written.
    pub async fn use_extent(&self, device: &str, file: &str) -> Result<()> {
        let sql = "INSERT INTO extent_users SELECT $1, MIN(id) FROM device_extents WHERE device = $2 \
            AND file_id = $3 AND is_written HAVING COUNT(*) > 0 AND NOT BOOL_OR(EXISTS \
            (SELECT 1 FROM extent_users WHERE node = $1 AND extent_id = id))";
        let statements = vec![lock(device), sql!(sql, self.node(), device, file)];
        self.durable.transact(statements).await.map(drop)
    }

    /// Gives this node the first free extent `within` these offsets to write the file to. It gives
    /// none if there is no room, if the file is there, or if a node that is up is writing it.
    pub async fn allocate_extent(
        &self,
        device: &str,
        within: Range<u64>,
        file: &str,
        bytes: u64,
    ) -> Result<Option<Extent>> {
        let free = format!(
            "DELETE FROM device_extents WHERE device = $1 AND (is_written OR writer = (SELECT \
             folder_id FROM nodes WHERE name = $2) OR allocated_at < {NOW} - $3) \
             AND NOT EXISTS (SELECT 1 FROM extent_users WHERE extent_id = id)"
        );
        let allocate = format!(
            "INSERT INTO device_extents SELECT $1, $2, gap, $3, $4, (SELECT \
            folder_id FROM nodes WHERE name = $7), {NOW} FROM (SELECT $5 AS gap \
            UNION SELECT start + bytes FROM device_extents WHERE device = $2) AS gaps \
            WHERE gap + $3 <= $6 AND NOT EXISTS (SELECT 1 FROM device_extents WHERE device = $2 \
            AND start < gap + $3 AND gap < start + bytes) AND NOT EXISTS (SELECT 1 FROM \
            device_extents JOIN extent_users ON extent_id = id JOIN nodes ON name = node \
            WHERE device = $2 AND file_id = $4 AND (is_written OR is_up)) ORDER BY gap LIMIT 1"
        );
        let own = "INSERT INTO extent_users SELECT $1, id FROM device_extents WHERE id = $2";
        let id = random_hex::<16>();
        let allocate =
            sql!(allocate, id, device, bytes, file, within.start, within.end, self.node());
        let statements = vec![
            lock(device),
            sql!(free, device, self.node(), LONGEST_WRITE),
            allocate,
            sql!(own, self.node(), id),
        ];
        if self.durable.transact(statements).await?[2] == 0 {
            return Ok(None);
        }
        Ok(self.own_extents(device).await?.into_iter().find(|it| it.id == id))
    }

    /// From then on, nobody may write to it.
    pub async fn finish_extent(&self, id: &str) -> Result<()> {
        let sql = "UPDATE device_extents SET is_written = TRUE WHERE id = $1";
        self.durable.run(sql!(sql, id)).await.map(drop)
    }

    /// This node's host must neither write nor map it any more.
    pub async fn release_extent(&self, id: &str) -> Result<()> {
        let sql = "DELETE FROM extent_users WHERE node = $1 AND extent_id = $2";
        self.durable.run_promptly(sql!(sql, self.node(), id)).await.map(drop)
    }

    /// The extents of which this node is a user.
    pub async fn own_extents(&self, device: &str) -> Result<Vec<Extent>> {
        let sql = "SELECT *, EXISTS (SELECT 1 FROM parcel_files JOIN holders USING (parcel_id) \
            WHERE file_id = it.file_id AND holders.node = $1) AS is_needed FROM device_extents AS it \
            JOIN extent_users ON extent_id = id WHERE node = $1 AND device = $2 ORDER BY start";
        let decode = |row: &Row| {
            Ok(Extent {
                id: row.get("id")?,
                start: row.get("start")?,
                bytes: row.get("bytes")?,
                file: row.get("file_id")?,
                is_written: row.get("is_written")?,
                is_needed: row.get("is_needed")?,
            })
        };
        self.durable.all(sql!(sql, self.node(), device), decode).await
    }
}
