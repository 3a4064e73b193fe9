//! Copies a cluster's database to a SQLite file for a backup, and from there to an empty database.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use futures_util::TryStreamExt;
use sqlx::{AssertSqlSafe, Executor, PgConnection};

use crate::artifacts::{ANY_GIVEN, USES};
use crate::backend::{self, NO_TIMEOUTS, for_postgres};
use crate::database::Database;
use crate::error::{Error, Result};
use crate::sql::{Json, NOW, Row, Sql, sql};
use crate::tables::{TABLES, Table};
use crate::{Base, Cause, FileRecord, Keep, Store, random_hex};

/// Beside [`TABLES`]. The others have only what nodes hold, or can be made again.
const OF_A_CLUSTER: [&str; 5] = ["nodes", "parcels", "files", "file_sizes", "parcel_files"];
const AT_ONE_MOMENT: &str = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY";
const PINNED_FOR: Duration = Duration::from_secs(24 * 3600);
const BATCH: usize = 500;
const DURABLE: &str = "(SELECT id FROM parcels WHERE is_durable)";

impl Store {
    /// Fills this new SQLite database with a cluster's, as that is at one moment. The artifacts that
    /// were on their way to the bucket then are kept for it, and it waits for them for a while.
    pub async fn dump_from(&self, url: &str, time_limit: Duration) -> Result<()> {
        let (pool, id) = (backend::postgres(url, 2)?, random_hex::<16>());
        let live = Database::remote(pool.clone());
        let mut moment = pool.begin_with(AT_ONE_MOMENT).await?;
        moment.execute(NO_TIMEOUTS).await?;
        let due = format!(
            "SELECT id FROM parcels WHERE NOT is_durable AND EXISTS (SELECT 1 FROM {USES} AND must_last)"
        );
        let due: Vec<String> =
            sqlx::query_scalar(AssertSqlSafe(due)).fetch_all(&mut *moment).await?;
        let pin = format!(
            "INSERT INTO pinned_parcels SELECT json_array_elements_text($1::json), $2, {NOW} + $3"
        );
        live.run(sql!(pin, Json(&due), id, PINNED_FOR)).await?;
        for name in TABLES.into_iter().chain(OF_A_CLUSTER) {
            self.copy_rows(&mut moment, name, sql!(format!("SELECT * FROM {name}"))).await?;
        }
        moment.commit().await?;

        // A snapshot that is damaged has no template, and can never be durable.
        let coming = format!(
            "SELECT id FROM parcels WHERE id = {ANY_GIVEN} AND NOT is_durable AND build_id IS \
             DISTINCT FROM '' AND EXISTS (SELECT 1 FROM holders JOIN nodes ON name = node \
             WHERE parcel_id = id AND is_whole AND is_up) LIMIT 1"
        );
        let (coming, began) = (sql!(coming, Json(&due)), Instant::now());
        while began.elapsed() < time_limit && live.id::<String>(coming.clone()).await?.is_some() {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        let undurable = "DELETE FROM parcels WHERE NOT is_durable";
        let unused = "DELETE FROM files WHERE id NOT IN (SELECT file_id FROM parcel_files)";
        self.durable.transact(vec![sql!(undurable), sql!(unused)]).await?;
        let arrived = format!("(SELECT id FROM parcels WHERE id = {ANY_GIVEN} AND is_durable)");
        let files = format!("(SELECT file_id FROM parcel_files WHERE parcel_id IN {arrived})");
        let mut moment = pool.begin_with(AT_ONE_MOMENT).await?;
        moment.execute(NO_TIMEOUTS).await?;
        for (name, column, ids) in [
            ("parcels", "id", &arrived),
            ("files", "id", &files),
            ("file_sizes", "sized_id", &files),
            ("parcel_files", "parcel_id", &arrived),
        ] {
            let rows = sql!(format!("SELECT * FROM {name} WHERE {column} IN {ids}"), Json(&due));
            self.copy_rows(&mut moment, name, rows).await?;
        }
        moment.commit().await?;
        live.run(sql!("DELETE FROM pinned_parcels WHERE backup_id = $1", id)).await.map(drop)
    }

    /// A row that is here already stays.
    async fn copy_rows(&self, source: &mut PgConnection, name: &str, select: Sql) -> Result<()> {
        let (table, mut batch) = (Table::of(self, name).await?, Vec::new());
        let mut rows = source.fetch(for_postgres::query(select));
        while let Some(row) = rows.try_next().await? {
            let mut insert = table.insert(&Row::Postgres(row))?;
            insert.text += " ON CONFLICT DO NOTHING";
            batch.push(insert);
            if batch.len() == BATCH {
                self.quick.transact(std::mem::take(&mut batch)).await?;
            }
        }
        self.quick.transact(batch).await.map(drop)
    }

    /// For a dump: the names of the snapshots and templates that the bucket lacks, with their teams.
    pub async fn undurable_names(&self) -> Result<Vec<String>> {
        let sql = format!(
            "SELECT teams.name || '/' || it.name || ':' || tag AS id FROM (SELECT team_id, name, tag, \
             snapshot_id FROM snapshot_names UNION ALL SELECT builds.team_id, builds.name, tag, folder \
             FROM template_tags JOIN builds ON id = build_id WHERE tag NOT LIKE '#%') AS it \
             JOIN teams ON id = team_id WHERE snapshot_id NOT IN {DURABLE} ORDER BY 1"
        );
        self.readers.ids(sql!(sql)).await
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
