//! Keeps teams' quotas exact across a cluster. It needs PostgreSQL.
//!
//! A node claims a VM's share before it starts that VM. The transaction that makes the sandbox's row
//! a running one ends the claim, so the share is counted once at every moment.

use std::collections::HashMap;

use anyhow::Context;

use crate::error::Result;
use crate::sql::{Json, Row, sql};
use crate::team_usage::running;
use crate::{Quota, Running, Store, TeamId};

#[derive(Clone, Copy, Debug)]
pub struct Claim<'a> {
    /// Each of a node's claims has a higher one than the last.
    pub number: u64,
    pub team: &'a TeamId,
    /// The sandbox whose row will take the claim's place, if any will.
    pub sandbox: Option<&'a str>,
    pub cpus: u32,
    pub memory_mib: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub quota: Quota,
    /// What the team runs, apart from the sandbox of the claim.
    pub used: Running,
}

impl Store {
    /// Makes the claim, unless the team would then run more than is `allowed`.
    pub async fn claim(&self, claim: Claim<'_>, allowed: Running) -> Result<Option<Refusal>> {
        let sql = sql!(
            "SELECT quota, used AS sandboxes, used_cpus AS cpus, used_mib AS memory_mib \
             FROM claim_quota($1, $2, $3, $4, $5, $6, $7, $8, $9)",
            self.node(),
            claim.number,
            claim.team,
            claim.sandbox,
            claim.cpus,
            claim.memory_mib,
            allowed.sandboxes,
            allowed.cpus,
            allowed.memory_mib,
        );
        let decode = |row: &Row| {
            let name: String = row.get("quota")?;
            let quota = Quota::ALL.into_iter().find(|it| it.name() == name);
            Ok(Refusal { quota: quota.context("that is no quota")?, used: running(row)? })
        };
        self.durable.one(sql, decode).await
    }

    /// Ends this node's claims whose numbers are below `next`, apart from those that are `kept`.
    pub async fn release_claims(&self, next: u64, kept: &[u64]) -> Result<()> {
        let condition = "node = $1 AND number < $2 \
            AND number NOT IN (SELECT json_array_elements_text($3::json)::BIGINT)";
        self.durable.run(sql!(release(condition), self.node(), next, Json(kept))).await.map(drop)
    }

    /// What one team, or each, runs and has claimed on all nodes.
    pub async fn running_in_cluster(
        &self,
        team: Option<&TeamId>,
    ) -> Result<HashMap<TeamId, Running>> {
        let mut sql = sql!(format!("SELECT team_id, {SUMS} FROM team_counts"));
        if let Some(team) = team {
            sql.push(" WHERE team_id = ", team);
        }
        sql.text += " GROUP BY team_id";
        self.by_team(sql, running).await
    }
}

const SUMS: &str = "SUM(sandboxes)::BIGINT AS sandboxes, SUM(cpus)::BIGINT AS cpus, \
    SUM(memory_mib)::BIGINT AS memory_mib";

/// The statement that ends the claims which meet the condition.
pub(crate) fn release(condition: &str) -> String {
    format!(
        "WITH ended AS (DELETE FROM quota_claims WHERE {condition} RETURNING *) \
         SELECT add_to_counts(team_id, pg_backend_pid() % 16, -sandboxes, -cpus, -memory_mib, 0) \
         FROM (SELECT team_id, {SUMS} FROM ended GROUP BY team_id ORDER BY team_id) AS sums"
    )
}
