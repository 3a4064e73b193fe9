//! Sandboxes, running and lately ended.

use std::collections::BTreeMap;

use anyhow::Result;
use futures_util::TryStreamExt;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::sqlite::SqliteRow;
use sqlx::types::Json;
use sqlx::{QueryBuilder, Row};

use crate::{Store, TeamId, now};

#[derive(Clone, Debug, PartialEq)]
pub struct SandboxRecord {
    pub id: String,
    pub team: TeamId,
    pub template_id: String,
    pub build_id: String,
    pub hypervisor: String,
    pub envd_version: String,
    pub cpus: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
    pub slot: u32,
    pub lease: String,
    pub access_token: Option<String>,
    pub traffic_token: Option<String>,
    pub metadata: BTreeMap<String, String>,
    pub network: Network,
    pub idempotency_key: Option<String>,
    /// Tells a retry from another request that has the same key.
    pub request_digest: Option<String>,
    pub started_at: Timestamp,
    pub end_at: Timestamp,
    pub ended: Option<Ended>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ended {
    pub at: Timestamp,
    pub reason: String,
}

/// A sandbox's network settings, as its owner wrote them. New fields need a default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Network {
    pub allow_internet_access: Option<bool>,
    pub allow_out: Vec<String>,
    pub deny_out: Vec<String>,
    pub mask_request_host: Option<String>,
    pub hide_localhost_ports: bool,
}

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
    pub oldest_first: bool,
    /// The last one of the page before.
    pub after: Option<Cursor>,
}

impl Store {
    pub async fn insert_sandbox(&self, record: &SandboxRecord) -> Result<()> {
        sqlx::query(
            "INSERT INTO sandboxes (id, team_id, template_id, build_id, hypervisor, envd_version, cpus, \
             memory_mib, disk_mib, slot, lease, access_token, traffic_token, metadata, network, \
             idempotency_key, request_digest, started_at, end_at) \
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19)",
        )
        .bind(&record.id)
        .bind(&record.team)
        .bind(&record.template_id)
        .bind(&record.build_id)
        .bind(&record.hypervisor)
        .bind(&record.envd_version)
        .bind(record.cpus)
        .bind(record.memory_mib)
        .bind(record.disk_mib)
        .bind(record.slot)
        .bind(&record.lease)
        .bind(&record.access_token)
        .bind(&record.traffic_token)
        .bind(Json(&record.metadata))
        .bind(Json(&record.network))
        .bind(&record.idempotency_key)
        .bind(&record.request_digest)
        .bind(record.started_at.as_microsecond())
        .bind(record.end_at.as_microsecond())
        .execute(&self.quick)
        .await?;
        Ok(())
    }

    /// Saves the fields that change while a sandbox runs.
    pub async fn update_sandbox(&self, record: &SandboxRecord) -> Result<()> {
        sqlx::query("UPDATE sandboxes SET end_at = $2, network = $3 WHERE id = $1")
            .bind(&record.id)
            .bind(record.end_at.as_microsecond())
            .bind(Json(&record.network))
            .execute(&self.quick)
            .await?;
        Ok(())
    }

    /// The first reason stays.
    pub async fn end_sandbox(&self, id: &str, reason: &str) -> Result<()> {
        sqlx::query(
            "UPDATE sandboxes SET ended_at = $2, end_reason = $3, access_token = NULL, traffic_token = NULL \
             WHERE id = $1 AND ended_at IS NULL",
        )
        .bind(id)
        .bind(now().as_microsecond())
        .bind(reason)
        .execute(&self.quick)
        .await?;
        Ok(())
    }

    /// Forgets the sandboxes that ended before `time`, and of the rest all but the last `most`.
    pub async fn forget_ended(&self, time: Timestamp, most: u32) -> Result<()> {
        sqlx::query(
            "DELETE FROM sandboxes WHERE ended_at < $1 OR ended_at <= \
             (SELECT ended_at FROM sandboxes WHERE ended_at IS NOT NULL ORDER BY ended_at DESC LIMIT 1 OFFSET $2)",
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
        let row = sqlx::query("SELECT * FROM sandboxes WHERE team_id = $1 AND idempotency_key = $2 AND ended_at IS NULL")
            .bind(team)
            .bind(idempotency_key)
            .fetch_optional(&self.readers)
            .await?;
        row.as_ref().map(decode).transpose()
    }

    /// Those of every team.
    pub async fn all_running(&self) -> Result<Vec<SandboxRecord>> {
        let rows = sqlx::query("SELECT * FROM sandboxes WHERE ended_at IS NULL")
            .fetch_all(&self.readers)
            .await?;
        rows.iter().map(decode).collect()
    }

    /// The first `limit` of a team's running sandboxes that pass the filter.
    pub async fn running(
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
            if filter.metadata.iter().all(|(key, value)| record.metadata.get(key) == Some(value)) {
                page.push(record);
            }
        }
        Ok(page)
    }
}

fn decode(row: &SqliteRow) -> Result<SandboxRecord> {
    let ended = match row.try_get("ended_at")? {
        Some(at) => {
            Some(Ended { at: Timestamp::from_microsecond(at)?, reason: row.try_get("end_reason")? })
        }
        None => None,
    };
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
        idempotency_key: row.try_get("idempotency_key")?,
        request_digest: row.try_get("request_digest")?,
        started_at: Timestamp::from_microsecond(row.try_get("started_at")?)?,
        end_at: Timestamp::from_microsecond(row.try_get("end_at")?)?,
        ended,
    })
}
