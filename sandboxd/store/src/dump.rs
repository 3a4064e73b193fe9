//! Copies a cluster's database to a SQLite file for a backup, and from there to an empty database.

use std::collections::HashSet;

use futures_util::TryStreamExt;
use sqlx::{AssertSqlSafe, Executor};

use crate::backend::{self, NO_TIMEOUTS, for_postgres};
use crate::error::{Error, Result};
use crate::sql::{Row, sql};
use crate::tables::{TABLES, Table};
use crate::{Base, Cause, FileRecord, Keep, Store};

/// Beside [`TABLES`]. The others have only what nodes hold, or can be made again.
const OF_A_CLUSTER: [&str; 5] = ["nodes", "parcels", "files", "file_sizes", "parcel_files"];
const BATCH: usize = 500;
const DURABLE: &str = "(SELECT id FROM parcels WHERE is_durable)";

impl Store {
    /// Fills this new SQLite database with a cluster's, as that is at one moment.
    pub async fn dump_from(&self, url: &str) -> Result<()> {
        let pool = backend::postgres(url, 1)?;
        let mut source = pool.begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY").await?;
        source.execute(NO_TIMEOUTS).await?;
        for name in TABLES.into_iter().chain(OF_A_CLUSTER) {
            let (table, mut batch) = (Table::of(self, name).await?, Vec::new());
            let mut rows =
                source.fetch(sqlx::query(AssertSqlSafe(format!("SELECT * FROM {name}"))));
            while let Some(row) = rows.try_next().await? {
                batch.push(table.insert(&Row::Postgres(row))?);
                if batch.len() == BATCH {
                    self.quick.transact(std::mem::take(&mut batch)).await?;
                }
            }
            self.quick.transact(batch).await?;
        }
        Ok(source.commit().await?)
    }

    /// For an unlocked dump: makes it that of a cluster whose nodes are all down and empty. Each
    /// sandbox is paused in its last snapshot that is in the bucket, or ended if it has none.
    /// Returns how many were not paused in such a snapshot already.
    pub async fn keep_what_is_durable(&self) -> Result<usize> {
        const WHY: &str = "its latest state had not reached the bucket when the backup was taken";
        let unsettled = format!(
            "SELECT id FROM sandboxes WHERE ended_at IS NULL AND (snapshot_id IS NULL \
             OR NOT snapshot_is_own OR snapshot_id NOT IN {DURABLE})"
        );
        let ids: HashSet<String> = self.readers.ids(sql!(unsettled)).await?;
        for id in &ids {
            let Some(mut record) = self.sandbox(id).await? else { continue };
            let last = self.last_durable(id).await?;
            let Some((last, (_, build))) = last.and_then(|it| Some((it.clone(), it.snapshot_of?)))
            else {
                self.end_sandbox(&record, WHY).await?;
                continue;
            };
            let keep = if last.machine.is_some() { Keep::Memory } else { Keep::Disk };
            (record.build_id, record.base) = (build, Some(Base::own(last.id)));
            record.pause_for_restore(Cause::Crash, keep, Some(WHY.into()));
            self.update_sandbox(&record).await?;
        }
        let mut count = ids.len();
        for node in self.readers.ids::<String, Vec<_>>(sql!("SELECT name AS id FROM nodes")).await?
        {
            count += Self { node: node.into(), ..self.clone() }.settle_active_sandboxes().await?;
        }
        let statements = [
            format!("DELETE FROM snapshot_names WHERE snapshot_id NOT IN {DURABLE}"),
            format!("DELETE FROM baked_templates WHERE build_id NOT IN {DURABLE}"),
            format!(
                "DELETE FROM template_tags WHERE build_id IN \
                 (SELECT id FROM builds WHERE folder NOT IN {DURABLE})"
            ),
            format!(
                "UPDATE sandbox_steps SET snapshot_id = NULL, build_id = NULL \
                 WHERE snapshot_id NOT IN {DURABLE}"
            ),
            "DELETE FROM parcels WHERE NOT is_durable".into(),
            "DELETE FROM files WHERE id NOT IN (SELECT file_id FROM parcel_files)".into(),
            "UPDATE nodes SET is_up = FALSE, is_draining = FALSE".into(),
            // A restored cluster has its own part of the bucket, and trusts no node of the old one.
            "DELETE FROM secrets WHERE name IN ('cluster', 'peers')".into(),
        ];
        self.durable.transact(statements.into_iter().map(|it| sql!(it)).collect()).await?;
        Ok(count)
    }

    /// The first files past the id `after`. They have no path and no size.
    pub async fn files_after(&self, after: &str) -> Result<Vec<FileRecord>> {
        let decode = |row: &Row| {
            let (id, chunks, folder) = (row.get("id")?, row.get("chunks")?, row.get("folder")?);
            let is_stored = row.get("is_stored")?;
            Ok(FileRecord { path: String::new(), id, chunks, bytes: 0, folder, is_stored })
        };
        let sql = "SELECT * FROM files WHERE id > $1 ORDER BY id LIMIT $2";
        self.readers.all(sql!(sql, after, BATCH as u64), decode).await
    }

    /// Copies this dump to a cluster's database that no node has used. All or nothing.
    pub async fn load_into(&self, url: &str) -> Result<()> {
        let pool = backend::postgres(url, 1)?;
        let mut target = pool.begin().await?;
        target.execute(NO_TIMEOUTS).await?;
        target.execute("LOCK TABLE teams, nodes, secrets IN EXCLUSIVE MODE").await?;
        let used = "SELECT FROM teams UNION ALL SELECT FROM nodes";
        if target.fetch_optional(used).await?.is_some() {
            return Err(Error::Conflict("a node has started to use the database".into()));
        }
        for name in TABLES.into_iter().chain(OF_A_CLUSTER) {
            let (table, mut after) = (Table::of(self, name).await?, 0_i64);
            let next = format!(
                "SELECT rowid AS place, * FROM {name} WHERE rowid > $1 ORDER BY rowid LIMIT {BATCH}"
            );
            let decode = |row: &Row| Ok((row.get("place")?, table.insert(row)?));
            while let rows = self.readers.all(sql!(next.clone(), after), decode).await?
                && !rows.is_empty()
            {
                for (place, insert) in rows {
                    for_postgres::query(insert).execute(&mut *target).await?;
                    after = place;
                }
            }
        }
        Ok(target.commit().await?)
    }
}
