//! A cluster's nodes and their leases. This is for PostgreSQL alone, whose clock times them.
//!
//! ```text
//!  join --> up --- it leaves, or another finds its lease long past ---> down --- remove
//!            ^------------------------- join ---------------------------'
//! ```

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{Error, Result};
use crate::sql::{Json, NOW, Row, sql};
use crate::{Store, builds, claims, now};

/// What a daemon joins with.
#[derive(Clone, Debug)]
pub struct Candidate {
    pub folder_id: String,
    pub session: String,
    pub address: String,
    pub machine: Value,
}

/// What a node says of itself. New fields need a default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub version: String,
    /// Where clients reach this very node, if they can.
    pub url: Option<String>,
    /// Whether it takes requests.
    pub is_ready: bool,
    /// The other hypervisors whose snapshots it can restore.
    pub earlier_machines: Vec<Value>,
    pub running: usize,
    pub paused: usize,
    /// How full it is, by the nearest of its limits.
    pub load_percent: u32,
    /// Whether it indexes the metadata of the sandboxes that it creates. An earlier release
    /// doesn't.
    pub indexes_labels: bool,
    /// Whether it can do the upkeep that one node does for all. The first release can't.
    pub can_lead: bool,
    /// The newest format of templates that it reads. The first release doesn't say.
    pub template_format: u32,
    /// Whether it and its pager read what is encrypted. The first release doesn't.
    pub decrypts: bool,
    /// While it drains, what is left to do, in words. Once the list is empty, it may be stopped.
    pub left_to_drain: Option<Vec<String>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeRecord {
    pub name: String,
    pub address: String,
    pub machine: Value,
    pub report: Report,
    pub is_up: bool,
    pub has_lease: bool,
    pub is_draining: bool,
}

#[derive(Clone, Debug, Default)]
pub struct NodeChanges {
    /// The number of the latest change among these, or 0.
    pub number: u64,
    /// By their names. One that has been removed has no record.
    pub nodes: Vec<(String, Option<NodeRecord>)>,
}

impl Store {
    /// Takes a lease. The node keeps those of its sandboxes that have not passed to others.
    pub async fn join(&self, candidate: &Candidate, lease: Duration) -> Result<()> {
        let Candidate { folder_id, session, address, machine } = candidate;
        let sql = format!(
            "INSERT INTO nodes VALUES ($1, $2, $3, $4, $5, '{{}}', {NOW} + $6, TRUE) \
             ON CONFLICT (name) DO UPDATE SET folder_id = $2, session = $3, address = $4, \
             machine = $5, report = '{{}}', lease_until = {NOW} + $6, is_up = TRUE \
             WHERE nodes.folder_id = $2 OR NOT nodes.is_up"
        );
        let sql = sql!(sql, self.node(), folder_id, session, address, Json(machine), lease);
        if self.leases.run(sql).await? == 0 {
            return Err(Error::Conflict(format!(
                "another node is up under the name '{}'; give this one its own cluster.name",
                self.node()
            )));
        }
        Ok(())
    }

    /// Returns false if the node has been marked as down, or has joined again since.
    pub async fn renew(&self, session: &str, lease: Duration, report: &Report) -> Result<bool> {
        let sql = format!(
            "UPDATE nodes SET lease_until = {NOW} + $3, report = $4 \
             WHERE name = $1 AND session = $2 AND is_up"
        );
        Ok(self.leases.run(sql!(sql, self.node(), session, lease, Json(report))).await? > 0)
    }

    /// Marks this node as down. None of its sandboxes may be running.
    pub async fn leave(&self, session: &str) -> Result<()> {
        let sql = "UPDATE nodes SET is_up = FALSE WHERE name = $1 AND session = $2";
        self.leases.run(sql!(sql, self.node(), session)).await.map(drop)
    }

    pub async fn nodes(&self) -> Result<Vec<NodeRecord>> {
        let sql = format!("SELECT *, lease_until > {NOW} AS has_lease FROM nodes ORDER BY name");
        self.readers.all(sql!(sql), decode).await
    }

    /// The nodes that have joined, left or changed their state after the change of that `number`,
    /// and the nodes of these `names`.
    pub async fn node_changes(&self, number: u64, names: &[String]) -> Result<NodeChanges> {
        let sql = format!(
            "SELECT *, lease_until > {NOW} AS has_lease FROM (SELECT * FROM node_changes \
             WHERE number > $1 UNION ALL SELECT json_array_elements_text($2::json), 0) AS wanted \
             LEFT JOIN LATERAL (SELECT * FROM nodes WHERE name = changed_name LIMIT 1) AS found \
             ON TRUE"
        );
        let decode = |row: &Row| {
            let record = row.optional::<String>("name")?.map(|_| decode(row)).transpose()?;
            Ok((row.get::<u64>("number")?, (row.get("changed_name")?, record)))
        };
        let (numbers, nodes): (Vec<_>, _) =
            self.readers.all(sql!(sql, number, Json(names)), decode).await?.into_iter().unzip();
        Ok(NodeChanges { number: numbers.into_iter().max().unwrap_or(0), nodes })
    }

    /// Marks as down the nodes whose leases ended over `margin` ago, and returns their names.
    pub async fn find_down(&self, margin: Duration) -> Result<Vec<String>> {
        let sql = format!(
            "UPDATE nodes SET is_up = FALSE WHERE is_up AND lease_until + $1 < {NOW} \
             RETURNING name AS id"
        );
        self.durable.ids(sql!(sql, margin)).await
    }

    /// Takes the sandboxes of the nodes that are down, fails their builds, and ends their claims.
    /// Returns how many it has taken.
    pub async fn inherit(&self) -> Result<u64> {
        // The lock makes a node that joins again wait, and then see all of this or none.
        let down = "node IN (SELECT name FROM nodes WHERE NOT is_up FOR SHARE)";
        let take = format!(
            "UPDATE sandboxes SET node = $1, epoch = epoch + 1 WHERE ended_at IS NULL AND {down}"
        );
        let reason = "the node that ran the build was lost; start it again";
        let fail = sql!(format!("{} AND {down}", builds::FAIL), reason, now());
        let taken = self.durable.transact(vec![sql!(take, self.node()), fail]).await?[0];
        self.durable.run(sql!(claims::release(down))).await.map(|_| taken)
    }

    pub async fn set_draining(&self, name: &str, is_draining: bool) -> Result<()> {
        let sql = "UPDATE nodes SET is_draining = $2 WHERE name = $1";
        self.durable.run(sql!(sql, name, is_draining)).await.map(drop)
    }

    /// Forgets a node, and with it the data that only it has. Returns false, and does nothing,
    /// unless the node is down and owns no sandbox.
    pub async fn remove_node(&self, name: &str) -> Result<bool> {
        let remove = "DELETE FROM nodes WHERE name = $1 AND NOT is_up \
            AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE node = $1 AND ended_at IS NULL)";
        const GONE: &str = "NOT EXISTS (SELECT 1 FROM nodes WHERE name = $1)";
        let forget = |table| sql!(format!("DELETE FROM {table} WHERE node = $1 AND {GONE}"), name);
        let mut statements = vec![sql!(remove, name)];
        statements.extend(["baked_templates", "build_cache", "team_storage"].map(forget));
        statements.push(sql!(claims::release(&format!("node = $1 AND {GONE}")), name));
        Ok(self.durable.transact(statements).await?[0] > 0)
    }
}

fn decode(row: &Row) -> Result<NodeRecord> {
    Ok(NodeRecord {
        name: row.get("name")?,
        address: row.get("address")?,
        machine: row.json("machine")?,
        report: row.json("report")?,
        is_up: row.get("is_up")?,
        has_lease: row.get("has_lease")?,
        is_draining: row.get("is_draining")?,
    })
}
