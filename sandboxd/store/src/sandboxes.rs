//! Sandboxes, running, paused and lately ended.

use std::collections::HashSet;

use jiff::Timestamp;

use crate::error::{Error, Result};
use crate::spec::SpecColumns;
use crate::sql::{Json, Row, Sql, sql};
use crate::{Base, Ended, SandboxRecord, StartRecord, Store, TeamId, now};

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

/// How many rows a filter looks at in one go.
const BATCH: usize = 1000;

impl Store {
    pub async fn insert_sandbox(&self, record: &SandboxRecord) -> Result<()> {
        let mut sql = with_state(
            "INSERT INTO sandboxes (id, node, epoch, build_id, hypervisor, envd_version, disk_mib, \
             slot, lease, network, lifecycle, snapshot_id, snapshot_is_own, snapshot_is_mapped, \
             paused, started_at, end_at, metadata, env, team_id, template_id, cpus, memory_mib, \
             access_token, traffic_token, idempotency_key, request_digest, birth) \
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, \
             $18, $19",
            record,
        );
        sql.push(", ", &record.team)
            .push(", ", &record.template_id)
            .push(", ", record.cpus)
            .push(", ", record.memory_mib)
            .push(", ", &record.access_token)
            .push(", ", &record.traffic_token)
            .push(", ", &record.idempotency_key)
            .push(", ", &record.request_digest)
            .push(", ", record.first_start.as_ref().map(Json))
            .text += ")";
        self.durable.run(sql).await.map(drop)
    }

    /// Saves the fields that change in a sandbox's life, unless it has had another owner since.
    pub async fn update_sandbox(&self, record: &SandboxRecord) -> Result<()> {
        let sql = "UPDATE sandboxes SET build_id = $4, hypervisor = $5, envd_version = $6, \
            disk_mib = $7, slot = $8, lease = $9, network = $10, lifecycle = $11, \
            snapshot_id = $12, snapshot_is_own = $13, snapshot_is_mapped = $14, paused = $15, \
            started_at = $16, end_at = $17, metadata = $18, env = $19, \
            durable_snapshot_id = COALESCE((SELECT parcels.id \
            FROM parcels WHERE parcels.id = snapshot_id AND snapshot_is_own AND is_durable), \
            durable_snapshot_id) \
            WHERE id = $1 AND node = $2 AND epoch = $3 AND ended_at IS NULL";
        let sql = with_state(sql, record);
        match self.durable.run_promptly(sql).await? {
            0 => Err(Error::Conflict(format!("sandbox {} has passed to another node", record.id))),
            _ => Ok(()),
        }
    }

    /// Gives a paused sandbox to another node.
    pub async fn hand_over(&self, record: &SandboxRecord, node: &str) -> Result<()> {
        let sql = "UPDATE sandboxes SET node = $4, epoch = epoch + 1 \
            WHERE id = $1 AND node = $2 AND epoch = $3 AND paused IS NOT NULL";
        self.durable
            .run_promptly(sql!(sql, record.id, record.node, record.epoch, node))
            .await
            .map(drop)
    }

    /// Marks a sandbox as ended, erases its secrets, and releases its snapshots. If it has ended
    /// before, the first reason stays.
    pub async fn end_sandbox(&self, record: &SandboxRecord, reason: &str) -> Result<()> {
        let sql = "UPDATE sandboxes SET ended_at = $4, end_reason = $5, access_token = NULL, \
            traffic_token = NULL, env = '{}', snapshot_id = NULL, durable_snapshot_id = NULL, \
            paused = NULL WHERE id = $1 AND node = $2 AND epoch = $3 AND ended_at IS NULL";
        let sql = sql!(sql, record.id, record.node, record.epoch, now(), reason);
        self.durable.run(sql).await.map(drop)
    }

    /// Like [`Self::end_sandbox`], but after a failure it frees some of the ballast and tries
    /// again. Ending a sandbox is the way to make room on a full disk. The ballast lasts for eight
    /// calls.
    pub async fn end_sandbox_urgently(&self, record: &SandboxRecord, reason: &str) -> Result<()> {
        match (self.end_sandbox(record, reason).await, &self.ballast) {
            (Err(_), Some(ballast)) if ballast.release_some().await => {
                self.end_sandbox(record, reason).await
            }
            (ended, _) => ended,
        }
    }

    /// Forgets the sandboxes that ended before `time`, and of the rest all but the last `most`.
    pub async fn forget_ended(&self, time: Timestamp, most: u32) -> Result<()> {
        let sql = "DELETE FROM sandboxes WHERE ended_at < $1 OR ended_at <= \
            (SELECT ended_at FROM sandboxes WHERE ended_at IS NOT NULL \
            ORDER BY ended_at DESC LIMIT 1 OFFSET $2)";
        self.quick.run(sql!(sql, time, most)).await.map(drop)
    }

    pub async fn sandbox(&self, id: &str) -> Result<Option<SandboxRecord>> {
        self.readers.one(sql!("SELECT * FROM sandboxes WHERE id = $1", id), decode).await
    }

    /// Like [`Self::sandbox`], but it waits for any write to the row that is under way. It needs
    /// PostgreSQL.
    pub async fn sandbox_after_writes(&self, id: &str) -> Result<Option<SandboxRecord>> {
        self.durable.one(sql!("SELECT * FROM sandboxes WHERE id = $1 FOR SHARE", id), decode).await
    }

    pub async fn sandbox_with_key(
        &self,
        team: &TeamId,
        idempotency_key: &str,
    ) -> Result<Option<SandboxRecord>> {
        let sql = "SELECT * FROM sandboxes WHERE team_id = $1 AND idempotency_key = $2 \
            AND ended_at IS NULL";
        self.readers.one(sql!(sql, team, idempotency_key), decode).await
    }

    /// How a team's newest sandboxes started, oldest first. Those that have lately ended count too.
    pub async fn latest_starts(&self, team: &TeamId, limit: u32) -> Result<Vec<StartRecord>> {
        let sql = "SELECT birth FROM sandboxes WHERE team_id = $1 AND birth IS NOT NULL \
            ORDER BY started_at DESC LIMIT $2";
        let mut starts: Vec<StartRecord> =
            self.readers.all(sql!(sql, team, limit), |row| row.json("birth")).await?;
        starts.sort_by_key(|first_start| first_start.at);
        Ok(starts)
    }

    /// The running and paused ones that this node owns, of every team.
    pub async fn own_sandboxes(&self) -> Result<Vec<SandboxRecord>> {
        let sql = "SELECT * FROM sandboxes WHERE node = $1 AND ended_at IS NULL";
        self.readers.all(sql!(sql, self.node()), decode).await
    }

    /// Other nodes' sandboxes that have not ended, and last ran under one of these leases.
    pub async fn taken_over_from(&self, leases: &[String]) -> Result<Vec<SandboxRecord>> {
        let mut found = Vec::new();
        for batch in leases.chunks(BATCH) {
            let sql =
                "SELECT * FROM sandboxes WHERE ended_at IS NULL AND node <> $1 AND lease IN (NULL";
            let mut sql = sql!(sql, self.node());
            batch.iter().fold(&mut sql, |sql, lease| sql.push(", ", lease)).text += ")";
            found.extend(self.readers.all(sql, decode).await?);
        }
        Ok(found)
    }

    pub async fn own_sandbox_ids(&self) -> Result<HashSet<String>> {
        let sql = "SELECT id FROM sandboxes WHERE node = $1 AND ended_at IS NULL";
        self.readers.ids(sql!(sql, self.node())).await
    }

    /// The nodes on which a team's sandboxes have VMs.
    pub async fn nodes_of_team(&self, team: &TeamId) -> Result<HashSet<String>> {
        let sql = "SELECT DISTINCT node AS id FROM sandboxes WHERE team_id = $1 \
            AND ended_at IS NULL AND paused IS NULL";
        self.readers.ids(sql!(sql, team)).await
    }

    /// The first `limit` of a team's running and paused sandboxes that pass the filter.
    pub async fn sandboxes(
        &self,
        team: &TeamId,
        filter: &Filter,
        limit: usize,
    ) -> Result<Vec<SandboxRecord>> {
        let (beyond, order) = if filter.oldest_first { (">", "ASC") } else { ("<", "DESC") };
        let (mut page, mut after, mut batch) = (Vec::new(), filter.after.clone(), limit.min(BATCH));
        loop {
            let mut sql =
                sql!("SELECT * FROM sandboxes WHERE ended_at IS NULL AND team_id = $1", team);
            if let Some(template_id) = &filter.template_id {
                sql.push(" AND template_id = ", template_id);
            }
            if let Some(time) = filter.started_after {
                sql.push(" AND started_at >= ", time);
            }
            if let Some(last) = &after {
                sql.push(&format!(" AND (started_at, id) {beyond} ("), last.started_at);
                sql.push(", ", &last.id).text += ")";
            }
            sql.push(&format!(" ORDER BY started_at {order}, id {order} LIMIT "), batch as u64);
            let found = self.readers.all(sql, decode).await?;
            after = found.last().map(|it| Cursor { started_at: it.started_at, id: it.id.clone() });
            let is_last = found.len() < batch;
            page.extend(found.into_iter().filter(|record| filter.passes(record)));
            if is_last || page.len() >= limit {
                page.truncate(limit);
                return Ok(page);
            }
            batch = BATCH;
        }
    }
}

impl Filter {
    /// Applies the conditions that the query leaves out.
    fn passes(&self, record: &SandboxRecord) -> bool {
        self.is_paused.is_none_or(|wanted| record.seems_paused() == wanted)
            && self.metadata.iter().all(|(key, value)| record.spec.metadata.get(key) == Some(value))
    }
}

/// Binds the id and the owner, and then all that may change.
fn with_state(sql: &'static str, record: &SandboxRecord) -> Sql {
    let (base, spec) = (record.base.as_ref(), SpecColumns::from(&record.spec));
    sql!(
        sql,
        record.id,
        record.node,
        record.epoch,
        record.build_id,
        record.hypervisor,
        record.envd_version,
        record.disk_mib,
        record.slot,
        record.lease,
        Json(&spec.network),
        Json(&spec.lifecycle),
        base.map(|base| &base.snapshot),
        base.is_some_and(|base| base.is_own),
        base.is_some_and(|base| base.is_mapped),
        record.paused.as_ref().map(Json),
        record.started_at,
        record.end_at,
        Json(&spec.metadata),
        Json(&spec.env),
    )
}

fn decode(row: &Row) -> Result<SandboxRecord> {
    let ended = row.optional("ended_at")?.zip(row.optional("end_reason")?);
    let (is_own, is_mapped) = (row.get("snapshot_is_own")?, row.get("snapshot_is_mapped")?);
    let spec = SpecColumns {
        metadata: row.json("metadata")?,
        env: row.json("env")?,
        network: row.json("network")?,
        lifecycle: row.json("lifecycle")?,
    };
    Ok(SandboxRecord {
        id: row.get("id")?,
        team: row.get("team_id")?,
        node: row.get("node")?,
        epoch: row.get("epoch")?,
        template_id: row.get("template_id")?,
        build_id: row.get("build_id")?,
        hypervisor: row.get("hypervisor")?,
        envd_version: row.get("envd_version")?,
        cpus: row.get("cpus")?,
        memory_mib: row.get("memory_mib")?,
        disk_mib: row.get("disk_mib")?,
        slot: row.get("slot")?,
        lease: row.get("lease")?,
        access_token: row.optional("access_token")?,
        traffic_token: row.optional("traffic_token")?,
        spec: spec.try_into()?,
        base: row.optional("snapshot_id")?.map(|snapshot| Base { snapshot, is_own, is_mapped }),
        paused: row.optional("paused")?.map(|Json(paused)| paused),
        idempotency_key: row.optional("idempotency_key")?,
        request_digest: row.optional("request_digest")?,
        first_start: row.optional("birth")?.map(|Json(first_start)| first_start),
        started_at: row.get("started_at")?,
        end_at: row.get("end_at")?,
        ended: ended.map(|(at, reason)| Ended { at, reason }),
    })
}
