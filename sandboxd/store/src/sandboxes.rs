//! Sandboxes, running, paused and lately ended.
//!
//! A sandbox's variables may be large, and only a start needs them. So every record that is read
//! here lacks them, and [`Store::variables`] reads them.

use std::collections::{BTreeMap, HashSet};

use jiff::Timestamp;

use crate::error::{Error, Result};
use crate::labels::add_labels;
use crate::spec::SpecColumns;
use crate::sql::{Json, Row, Sql, sql};
use crate::{Base, Ended, SandboxRecord, StartRecord, Store, TeamId, now};

/// What [`Store::decode_sandbox`] reads.
pub(crate) const COLUMNS: &str = "id, team_id, node, epoch, template_id, build_id, hypervisor, \
    envd_version, cpus, memory_mib, disk_mib, slot, lease, access_token, traffic_token, metadata, \
    network, lifecycle, snapshot_id, snapshot_is_own, snapshot_is_mapped, paused, idempotency_key, \
    request_digest, birth, started_at, end_at, ended_at, end_reason";
/// The opposite of [`SandboxRecord::can_rest`]. This is the condition of an index.
const IS_ACTIVE: &str = r#"ended_at IS NULL AND (paused IS NULL OR paused LIKE '%"cause":"idle"%'
    OR paused LIKE '%"cause":"move"%' OR paused LIKE '%"is_unsaved":true%')"#;
/// How many leases one query looks for, and how many rows one statement deletes.
const BATCH: usize = 1000;

impl Store {
    pub async fn insert_sandbox(&self, record: &SandboxRecord) -> Result<()> {
        let mut sql = self.with_state(
            "INSERT INTO sandboxes (id, node, epoch, build_id, hypervisor, envd_version, disk_mib, \
             slot, lease, network, lifecycle, snapshot_id, snapshot_is_own, snapshot_is_mapped, \
             paused, started_at, end_at, cpus, memory_mib, metadata, env, team_id, template_id, \
             access_token, traffic_token, idempotency_key, request_digest, birth) \
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, \
             $18, $19",
            record,
        );
        sql.push(", ", Json(&record.spec.metadata))
            .push(", ", self.encrypt_json(&record.spec.env))
            .push(", ", &record.team)
            .push(", ", &record.template_id)
            .push(", ", record.access_token.clone().map(|it| self.encrypt(it)))
            .push(", ", record.traffic_token.clone().map(|it| self.encrypt(it)))
            .push(", ", &record.idempotency_key)
            .push(", ", &record.request_digest)
            .push(", ", record.first_start.as_ref().map(Json))
            .text += ")";
        match add_labels(record) {
            Some(labels) => self.durable.transact(vec![sql, labels]).await.map(drop),
            None => self.durable.run(sql).await.map(drop),
        }
    }

    /// Saves the fields that often change in a sandbox's life, unless it has had another owner
    /// since. Its metadata may be large, and is not among them. Its variables never change.
    pub async fn update_sandbox(&self, record: &SandboxRecord) -> Result<()> {
        self.update_with(record, Vec::new()).await
    }

    pub async fn update_sandbox_and_metadata(&self, record: &SandboxRecord) -> Result<()> {
        let is_own = "id = $1 AND node = $2 AND epoch = $3 AND ended_at IS NULL";
        let update = format!("UPDATE sandboxes SET metadata = $4 WHERE {is_own}");
        let unindex = format!(
            "DELETE FROM sandbox_labels WHERE sandbox_id IN (SELECT id FROM sandboxes WHERE {is_own})"
        );
        let SandboxRecord { id, node, epoch, spec, .. } = record;
        let statements =
            [sql!(update, id, node, epoch, Json(&spec.metadata)), sql!(unindex, id, node, epoch)];
        self.update_with(record, statements.into_iter().chain(add_labels(record)).collect()).await
    }

    async fn update_with(&self, record: &SandboxRecord, mut statements: Vec<Sql>) -> Result<()> {
        let sql = "UPDATE sandboxes SET build_id = $4, hypervisor = $5, envd_version = $6, \
            disk_mib = $7, slot = $8, lease = $9, network = $10, lifecycle = $11, \
            snapshot_id = $12, snapshot_is_own = $13, snapshot_is_mapped = $14, paused = $15, \
            started_at = $16, end_at = $17, cpus = $18, memory_mib = $19, \
            durable_snapshot_id = COALESCE((SELECT parcels.id \
            FROM parcels WHERE parcels.id = snapshot_id AND snapshot_is_own AND is_durable), \
            durable_snapshot_id) \
            WHERE id = $1 AND node = $2 AND epoch = $3 AND ended_at IS NULL";
        let sql = self.with_state(sql, record);
        statements.extend(record.paused.as_ref().map(|_| set_due(record, record.epoch + 1)));
        let changed = if statements.is_empty() {
            self.durable.run_promptly(sql).await?
        } else {
            statements.insert(0, sql);
            self.durable.transact(statements).await?[0]
        };
        match changed {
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
            traffic_token = NULL, env = '{}', network = '{}', snapshot_id = NULL, \
            durable_snapshot_id = NULL, paused = NULL WHERE id = $1 AND node = $2 AND epoch = $3 AND ended_at IS NULL";
        let sql = sql!(sql, record.id, record.node, record.epoch, now(), reason);
        if !record.spec.history {
            return self.durable.run(sql).await.map(drop);
        }
        let steps = "DELETE FROM sandbox_steps WHERE sandbox_id IN \
            (SELECT id FROM sandboxes WHERE id = $1 AND ended_at IS NOT NULL)";
        self.durable.transact(vec![sql, sql!(steps, record.id)]).await.map(drop)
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
        let last = "SELECT ended_at AS id FROM sandboxes WHERE ended_at IS NOT NULL \
            ORDER BY ended_at DESC LIMIT 1 OFFSET $1";
        let last: Option<i64> = self.readers.id(sql!(last, most)).await?;
        let until = last.unwrap_or(i64::MIN).max(time.as_microsecond() - 1);
        let sql = "DELETE FROM sandboxes WHERE id IN \
            (SELECT id FROM sandboxes WHERE ended_at <= $1 ORDER BY ended_at LIMIT $2)";
        // Lists and deadlines have no use for those that are kept.
        let unindex = |table| {
            let ended = "SELECT id FROM sandboxes WHERE ended_at IS NOT NULL";
            sql!(format!("DELETE FROM {table} WHERE sandbox_id IN ({ended})"))
        };
        while self.quick.run(sql!(sql, until, BATCH as u64)).await? == BATCH as u64 {}
        self.quick.run(unindex("sandbox_labels")).await?;
        self.quick.run(unindex("sandbox_deadlines")).await.map(drop)
    }

    pub async fn sandbox(&self, id: &str) -> Result<Option<SandboxRecord>> {
        let sql = format!("SELECT {COLUMNS} FROM sandboxes WHERE id = $1");
        self.readers.one(sql!(sql, id), |row| self.decode_sandbox(row)).await
    }

    /// Like [`Self::sandbox`], but it waits for any write to the row that is under way. On SQLite,
    /// no write outlasts its call.
    pub async fn sandbox_after_writes(&self, id: &str) -> Result<Option<SandboxRecord>> {
        if !self.durable.is_remote {
            return self.sandbox(id).await;
        }
        let sql = format!("SELECT {COLUMNS} FROM sandboxes WHERE id = $1 FOR SHARE");
        self.durable.one(sql!(sql, id), |row| self.decode_sandbox(row)).await
    }

    /// A sandbox's variables, or none if it has ended.
    pub async fn variables(&self, id: &str) -> Result<Option<BTreeMap<String, String>>> {
        let sql = "SELECT env FROM sandboxes WHERE id = $1 AND ended_at IS NULL";
        self.readers.one(sql!(sql, id), |row| self.decrypt_json(row, "env")).await
    }

    pub async fn sandbox_with_key(
        &self,
        team: &TeamId,
        idempotency_key: &str,
    ) -> Result<Option<SandboxRecord>> {
        let sql = format!(
            "SELECT {COLUMNS} FROM sandboxes WHERE team_id = $1 AND idempotency_key = $2 \
             AND ended_at IS NULL"
        );
        self.readers.one(sql!(sql, team, idempotency_key), |row| self.decode_sandbox(row)).await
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

    /// This node's sandboxes that must have tasks, because they can't rest.
    pub async fn active_sandboxes(&self) -> Result<Vec<SandboxRecord>> {
        self.readers.all(self.select_active(COLUMNS), |row| self.decode_sandbox(row)).await
    }

    pub async fn active_sandbox_ids(&self) -> Result<HashSet<String>> {
        self.readers.ids(self.select_active("id")).await
    }

    fn select_active(&self, columns: &str) -> Sql {
        let index = self.using("sandboxes_active");
        let sql =
            format!("SELECT {columns} FROM sandboxes {index} WHERE node = $1 AND {IS_ACTIVE}");
        sql!(sql, self.node())
    }

    /// Other nodes' sandboxes that can't rest, and last ran under one of these leases.
    pub async fn taken_over_from(&self, leases: &[String]) -> Result<Vec<SandboxRecord>> {
        let mut found = Vec::new();
        for batch in leases.chunks(BATCH) {
            let index = self.using("sandboxes_active");
            let sql = format!(
                "SELECT {COLUMNS} FROM sandboxes {index} WHERE {IS_ACTIVE} AND node <> $1 \
                 AND lease IN (NULL"
            );
            let mut sql = sql!(sql, self.node());
            batch.iter().fold(&mut sql, |sql, lease| sql.push(", ", lease)).text += ")";
            found.extend(self.readers.all(sql, |row| self.decode_sandbox(row)).await?);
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

    /// Binds the id and the owner, and then all that may change.
    fn with_state(&self, sql: &'static str, record: &SandboxRecord) -> Sql {
        let (base, spec) = (record.base.as_ref(), SpecColumns::from(&record.spec));
        let network = match record.spec.network.is_confidential() {
            true => self.encrypt_json(&spec.network),
            false => spec.network.to_string(),
        };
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
            network,
            Json(&spec.lifecycle),
            base.map(|base| &base.snapshot),
            base.is_some_and(|base| base.is_own),
            base.is_some_and(|base| base.is_mapped),
            record.paused.as_ref().map(Json),
            record.started_at,
            record.end_at,
            record.cpus,
            record.memory_mib,
        )
    }

    pub(crate) fn decode_sandbox(&self, row: &Row) -> Result<SandboxRecord> {
        let ended = row.optional("ended_at")?.zip(row.optional("end_reason")?);
        let (is_own, is_mapped) = (row.get("snapshot_is_own")?, row.get("snapshot_is_mapped")?);
        let spec = SpecColumns {
            metadata: row.json("metadata")?,
            env: serde_json::json!({}),
            network: self.decrypt_json(row, "network")?,
            lifecycle: row.json("lifecycle")?,
        };
        let token = |column| row.optional(column)?.map(|it| self.decrypt(it)).transpose();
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
            access_token: token("access_token")?,
            traffic_token: token("traffic_token")?,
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
}

/// The statement that records when a paused sandbox is due, unless it has another owner by now. A
/// row that is there is replaced only if its epoch is below `older_than`.
pub(crate) fn set_due(record: &SandboxRecord, older_than: u64) -> Sql {
    let sql = "INSERT INTO sandbox_deadlines SELECT id, epoch, $3, node FROM sandboxes \
        WHERE id = $1 AND epoch = $2 ON CONFLICT (sandbox_id) \
        DO UPDATE SET sandbox_epoch = $2, due_at = $3, due_node = EXCLUDED.due_node \
        WHERE sandbox_deadlines.sandbox_epoch < $4";
    sql!(sql, record.id, record.epoch, record.due_at(), older_than)
}
