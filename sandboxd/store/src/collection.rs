//! Collects the garbage among a cluster's artifacts and files. A pass looks at what has been
//! released, and at a few other artifacts in turn, so it costs the same however many there are.

use std::collections::HashSet;
use std::time::Duration;

use crate::Store;
use crate::artifacts::{ANY_GIVEN, IS_HAD, TAKE_LOCK, USES};
use crate::error::Result;
use crate::sql::{Json, NOW, Row, sql};

const BATCH: usize = 500;

impl Store {
    /// Forgets artifacts that nothing uses and no node that is up holds. `cursor` says where the
    /// last pass has ended.
    pub async fn collect_artifacts(&self, cursor: &mut String) -> Result<()> {
        let unpin = format!("DELETE FROM pinned_parcels WHERE expires_at < {NOW}");
        self.durable.run(sql!(unpin)).await?;
        let released = format!(
            "DELETE FROM released_parcels WHERE released_id IN \
             (SELECT released_id FROM released_parcels LIMIT {BATCH}) RETURNING released_id AS id"
        );
        loop {
            let ids: Vec<String> = self.durable.ids(sql!(released.clone())).await?;
            self.forget_unused(&ids).await?;
            if ids.len() < BATCH {
                break;
            }
        }
        let next = format!("SELECT id FROM parcels WHERE id > $1 ORDER BY id LIMIT {BATCH}");
        let ids: Vec<String> = self.readers.ids(sql!(next, *cursor)).await?;
        self.forget_unused(&ids).await?;
        *cursor = ids.get(BATCH - 1).cloned().unwrap_or_default();
        Ok(())
    }

    async fn forget_unused(&self, among: &[String]) -> Result<()> {
        if among.is_empty() {
            return Ok(());
        }
        let is_garbage = format!(
            "id = {ANY_GIVEN} AND NOT EXISTS (SELECT 1 FROM {USES}) AND NOT EXISTS \
             (SELECT 1 FROM holders JOIN nodes ON name = node WHERE parcel_id = parcels.id AND is_up)"
        );
        // The search is made without the lock, and what it finds is checked under it.
        let search = sql!(format!("SELECT id FROM parcels WHERE {is_garbage}"), Json(among));
        let found: Vec<String> = self.readers.ids(search).await?;
        if !found.is_empty() {
            let release = format!(
                "UPDATE files SET released_at = {NOW} \
                 WHERE id IN (SELECT file_id FROM parcel_files WHERE parcel_id = {ANY_GIVEN})"
            );
            let delete = format!("DELETE FROM parcels WHERE {is_garbage}");
            let (release, delete) = (sql!(release, Json(&found)), sql!(delete, Json(&found)));
            self.durable.transact(vec![sql!(TAKE_LOCK), release, delete]).await?;
        }
        Ok(())
    }

    /// Forgets some files that no artifact has had for so long. Returns their folders in the bucket,
    /// and whether more may be due.
    pub async fn collect_files(&self, kept_for: Duration) -> Result<(Vec<String>, bool)> {
        let is_due = format!("released_at <= (SELECT {NOW} - $2)");
        let search =
            format!("SELECT id, folder FROM files WHERE {is_due} ORDER BY released_at LIMIT $1");
        let decode = |row: &Row| Ok((row.get::<String>("id")?, row.get::<String>("folder")?));
        let found = self.readers.all(sql!(search, BATCH as u64, kept_for), decode).await?;
        let (ids, mut folders): (Vec<_>, Vec<_>) = found.into_iter().unzip();
        if !ids.is_empty() {
            let delete =
                format!("DELETE FROM files WHERE id = {ANY_GIVEN} AND {is_due} AND NOT {IS_HAD}");
            let keep =
                format!("UPDATE files SET released_at = NULL WHERE id = {ANY_GIVEN} AND {IS_HAD}");
            let (delete, keep) = (sql!(delete, Json(&ids), kept_for), sql!(keep, Json(&ids)));
            self.durable.transact(vec![sql!(TAKE_LOCK), delete, keep]).await?;
            let left = format!("SELECT folder AS id FROM files WHERE id = {ANY_GIVEN}");
            let left: HashSet<String> = self.readers.ids(sql!(left, Json(&ids))).await?;
            folders.retain(|folder| !left.contains(folder));
        }
        Ok((folders, ids.len() == BATCH))
    }
}
