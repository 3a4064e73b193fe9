//! Sandboxes, running, paused and lately ended.

use anyhow::Result;
use futures_util::TryStreamExt;
use jiff::Timestamp;
use sqlx::query::Query;
use sqlx::sqlite::{Sqlite, SqliteArguments, SqliteRow};
use sqlx::types::Json;
use sqlx::{QueryBuilder, Row, SqlitePool};

use crate::{Base, Birth, Ended, SandboxRecord, Store, TeamId, now};

/// A place in the order of sandboxes.
#[derive(Clone, Debug, PartialEq)]
pub struct Cursor {
    pub started_at: Timestamp,
    pub id: String,
}

#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub template_id: Option<String>,
    pub started_after: Option<Timestamp>,
    /// Each of these pairs must be there.
    pub metadata: Vec<(String, String)>,
    /// Whether it must seem paused, or must not.
    pub is_paused: Option<bool>,
    pub oldest_first: bool,
    /// The last one of the page before.
    pub after: Option<Cursor>,
}

impl Store {
    pub async fn insert_sandbox(&self, record: &SandboxRecord) -> Result<()> {
        let sql = "INSERT INTO sandboxes (id, build_id, hypervisor, envd_version, disk_mib, slot, \
            lease, network, lifecycle, snapshot_id, snapshot_is_own, snapshot_is_mapped, paused, \
            started_at, end_at, team_id, template_id, cpus, memory_mib, access_token, \
            traffic_token, metadata, env, idempotency_key, request_digest, birth) \
            VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, \
            $18, $19, $20, $21, $22, $23, $24, $25, $26)";
        bind_state(sql, record)
            .bind(&record.team)
            .bind(&record.template_id)
            .bind(record.cpus)
            .bind(record.memory_mib)
            .bind(&record.access_token)
            .bind(&record.traffic_token)
            .bind(Json(&record.metadata))
            .bind(Json(&record.env))
            .bind(&record.idempotency_key)
            .bind(&record.request_digest)
            .bind(record.birth.as_ref().map(Json))
            .execute(self.writer_for(record))
            .await?;
        Ok(())
    }

    /// Saves the fields that change in a sandbox's life.
    pub async fn update_sandbox(&self, record: &SandboxRecord) -> Result<()> {
        let sql = "UPDATE sandboxes SET build_id = $2, hypervisor = $3, envd_version = $4, \
            disk_mib = $5, slot = $6, lease = $7, network = $8, lifecycle = $9, \
            snapshot_id = $10, snapshot_is_own = $11, snapshot_is_mapped = $12, paused = $13, \
            started_at = $14, end_at = $15 WHERE id = $1";
        bind_state(sql, record).execute(self.writer_for(record)).await?;
        Ok(())
    }

    /// The first reason stays. Its secrets go, and its hold on a snapshot.
    pub async fn end_sandbox(&self, record: &SandboxRecord, reason: &str) -> Result<()> {
        sqlx::query(
            "UPDATE sandboxes SET ended_at = $2, end_reason = $3, access_token = NULL, \
             traffic_token = NULL, env = '{}', snapshot_id = NULL, paused = NULL WHERE id = $1 \
             AND ended_at IS NULL",
        )
        .bind(&record.id)
        .bind(now().as_microsecond())
        .bind(reason)
        .execute(self.writer_for(record))
        .await?;
        Ok(())
    }

    /// A sandbox that has a snapshot of its own outlives a power cut, so its row must.
    fn writer_for(&self, record: &SandboxRecord) -> &SqlitePool {
        if record.base.as_ref().is_some_and(|base| base.is_own) {
            &self.durable
        } else {
            &self.quick
        }
    }

    /// Forgets the sandboxes that ended before `time`, and of the rest all but the last `most`.
    pub async fn forget_ended(&self, time: Timestamp, most: u32) -> Result<()> {
        sqlx::query(
            "DELETE FROM sandboxes WHERE ended_at < $1 OR ended_at <= \
             (SELECT ended_at FROM sandboxes WHERE ended_at IS NOT NULL \
             ORDER BY ended_at DESC LIMIT 1 OFFSET $2)",
        )
        .bind(time.as_microsecond())
        .bind(most)
        .execute(&self.quick)
        .await?;
        Ok(())
    }

    pub async fn sandbox(&self, id: &str) -> Result<Option<SandboxRecord>> {
        let row = sqlx::query("SELECT * FROM sandboxes WHERE id = $1")
            .bind(id)
            .fetch_optional(&self.readers)
            .await?;
        row.as_ref().map(decode).transpose()
    }

    pub async fn sandbox_with_key(
        &self,
        team: &TeamId,
        idempotency_key: &str,
    ) -> Result<Option<SandboxRecord>> {
        let row = sqlx::query(
            "SELECT * FROM sandboxes WHERE team_id = $1 \
            AND idempotency_key = $2 AND ended_at IS NULL",
        )
        .bind(team)
        .bind(idempotency_key)
        .fetch_optional(&self.readers)
        .await?;
        row.as_ref().map(decode).transpose()
    }

    /// Of a team's sandboxes, with those that have lately ended. Oldest first.
    pub async fn latest_starts(&self, team: &TeamId, limit: u32) -> Result<Vec<Birth>> {
        let sql = "SELECT birth FROM sandboxes WHERE team_id = $1 AND birth IS NOT NULL \
            ORDER BY started_at DESC LIMIT $2";
        let found = sqlx::query_scalar(sql).bind(team).bind(limit).fetch_all(&self.readers).await?;
        let mut births: Vec<Birth> = found.into_iter().map(|Json(birth)| birth).collect();
        births.sort_by_key(|birth| birth.at);
        Ok(births)
    }

    /// The running and paused ones of every team.
    pub async fn all_sandboxes(&self) -> Result<Vec<SandboxRecord>> {
        let rows = sqlx::query("SELECT * FROM sandboxes WHERE ended_at IS NULL")
            .fetch_all(&self.readers)
            .await?;
        rows.iter().map(decode).collect()
    }

    /// The first `limit` of a team's running and paused sandboxes that pass the filter.
    pub async fn sandboxes(
        &self,
        team: &TeamId,
        filter: &Filter,
        limit: usize,
    ) -> Result<Vec<SandboxRecord>> {
        let (beyond, order) = if filter.oldest_first { (">", "ASC") } else { ("<", "DESC") };
        let mut query =
            QueryBuilder::new("SELECT * FROM sandboxes WHERE ended_at IS NULL AND team_id = ");
        query.push_bind(team);
        if let Some(template_id) = &filter.template_id {
            query.push(" AND template_id = ").push_bind(template_id);
        }
        if let Some(time) = filter.started_after {
            query.push(" AND started_at >= ").push_bind(time.as_microsecond());
        }
        if let Some(last) = &filter.after {
            query.push(format_args!(" AND (started_at, id) {beyond} ("));
            query
                .push_bind(last.started_at.as_microsecond())
                .push(", ")
                .push_bind(&last.id)
                .push(")");
        }
        query.push(format_args!(" ORDER BY started_at {order}, id {order}"));

        let (mut rows, mut page) = (query.build().fetch(&self.readers), Vec::new());
        while page.len() < limit
            && let Some(row) = rows.try_next().await?
        {
            let record = decode(&row)?;
            if filter.is_paused.is_none_or(|wanted| record.seems_paused() == wanted)
                && filter
                    .metadata
                    .iter()
                    .all(|(key, value)| record.metadata.get(key) == Some(value))
            {
                page.push(record);
            }
        }
        Ok(page)
    }
}

/// Binds the id, and then all that may change.
fn bind_state<'a>(
    sql: &'static str,
    record: &'a SandboxRecord,
) -> Query<'a, Sqlite, SqliteArguments> {
    let base = record.base.as_ref();
    sqlx::query(sql)
        .bind(&record.id)
        .bind(&record.build_id)
        .bind(&record.hypervisor)
        .bind(&record.envd_version)
        .bind(record.disk_mib)
        .bind(record.slot)
        .bind(&record.lease)
        .bind(Json(&record.network))
        .bind(Json(&record.lifecycle))
        .bind(base.map(|base| &base.snapshot))
        .bind(base.is_some_and(|base| base.is_own))
        .bind(base.is_some_and(|base| base.is_mapped))
        .bind(record.paused.as_ref().map(Json))
        .bind(record.started_at.as_microsecond())
        .bind(record.end_at.as_microsecond())
}

fn decode(row: &SqliteRow) -> Result<SandboxRecord> {
    let ended = match row.try_get("ended_at")? {
        Some(at) => {
            Some(Ended { at: Timestamp::from_microsecond(at)?, reason: row.try_get("end_reason")? })
        }
        None => None,
    };
    let (is_own, is_mapped) = (row.try_get("snapshot_is_own")?, row.try_get("snapshot_is_mapped")?);
    let base = row.try_get::<Option<_>, _>("snapshot_id")?.map(|snapshot| Base {
        snapshot,
        is_own,
        is_mapped,
    });
    Ok(SandboxRecord {
        id: row.try_get("id")?,
        team: row.try_get("team_id")?,
        template_id: row.try_get("template_id")?,
        build_id: row.try_get("build_id")?,
        hypervisor: row.try_get("hypervisor")?,
        envd_version: row.try_get("envd_version")?,
        cpus: row.try_get("cpus")?,
        memory_mib: row.try_get("memory_mib")?,
        disk_mib: row.try_get("disk_mib")?,
        slot: row.try_get("slot")?,
        lease: row.try_get("lease")?,
        access_token: row.try_get("access_token")?,
        traffic_token: row.try_get("traffic_token")?,
        metadata: row.try_get::<Json<_>, _>("metadata")?.0,
        network: row.try_get::<Json<_>, _>("network")?.0,
        env: row.try_get::<Json<_>, _>("env")?.0,
        lifecycle: row.try_get::<Json<_>, _>("lifecycle")?.0,
        base,
        paused: row.try_get::<Option<Json<_>>, _>("paused")?.map(|paused| paused.0),
        idempotency_key: row.try_get("idempotency_key")?,
        request_digest: row.try_get("request_digest")?,
        birth: row.try_get::<Option<Json<_>>, _>("birth")?.map(|birth| birth.0),
        started_at: Timestamp::from_microsecond(row.try_get("started_at")?)?,
        end_at: Timestamp::from_microsecond(row.try_get("end_at")?)?,
        ended,
    })
}
