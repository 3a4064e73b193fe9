//! What a node must know of its paused sandboxes, most of which have no task. No query here returns
//! more than a batch of them.

use jiff::Timestamp;

use crate::error::Result;
use crate::labels::add_labels;
use crate::sandboxes::{COLUMNS, set_due};
use crate::sql::{Row, Sql, sql};
use crate::{SandboxRecord, Store, TeamId};

const OWN_AND_PAUSED: &str = "node = $1 AND ended_at IS NULL AND paused IS NOT NULL";
/// How many rows are indexed in one transaction. Each may be large.
const INDEX_BATCH: u32 = 50;

/// When a paused sandbox needs its task. See [`SandboxRecord::due_at`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Due {
    pub at: Timestamp,
    pub id: String,
}

impl Store {
    /// The earliest of this node's paused sandboxes that are due after `after`, and by `until`.
    pub async fn due_sandboxes(
        &self,
        after: &Due,
        until: Timestamp,
        limit: u32,
    ) -> Result<Vec<Due>> {
        let sql = format!(
            "SELECT id, due_at FROM sandbox_deadlines CROSS JOIN sandboxes {} \
             WHERE id = sandbox_id AND {OWN_AND_PAUSED} AND due_node = $1 \
             AND (due_at, sandbox_id) > ($2, $3) AND due_at <= $4 ORDER BY due_at, sandbox_id LIMIT $5",
            self.using("sandboxes_paused_on_node")
        );
        let decode = |row: &Row| Ok(Due { at: row.get("due_at")?, id: row.get("id")? });
        self.readers.all(sql!(sql, self.node(), after.at, after.id, until, limit), decode).await
    }

    /// The first ids past `after` of this node's paused sandboxes whose timeouts are running.
    pub async fn timing_out_while_paused(&self, after: &str, limit: u32) -> Result<Vec<String>> {
        let sql = format!(
            r#"SELECT id FROM sandboxes {} WHERE node = $1 AND ended_at IS NULL
               AND paused LIKE '%"timeout":"running"%' AND id > $2 ORDER BY id LIMIT $3"#,
            self.using("sandboxes_timing_out")
        );
        self.readers.ids(sql!(sql, self.node(), after, limit)).await
    }

    /// The first ids past `after` of this node's paused sandboxes, each with its team and its
    /// access token.
    pub async fn paused_tokens(
        &self,
        after: &str,
        limit: u32,
    ) -> Result<Vec<(String, TeamId, Option<String>)>> {
        let sql = format!(
            "SELECT id, team_id, access_token FROM sandboxes {} WHERE {OWN_AND_PAUSED} AND id > $2 \
             ORDER BY id LIMIT $3",
            self.using("sandboxes_paused_on_node")
        );
        let decode = |row: &Row| {
            let token = row.optional("access_token")?.map(|it| self.decrypt(it)).transpose()?;
            Ok((row.get("id")?, row.get("team_id")?, token))
        };
        self.readers.all(sql!(sql, self.node(), after, limit), decode).await
    }

    pub async fn count_own_paused(&self) -> Result<u32> {
        let index = self.using("sandboxes_paused_on_node");
        let sql = format!("SELECT COUNT(*) AS count FROM sandboxes {index} WHERE {OWN_AND_PAUSED}");
        self.readers.count(sql!(sql, self.node())).await
    }

    /// Records the deadlines of the paused sandboxes that have passed to this node, or that an
    /// earlier release has stored. Returns whether there were any.
    pub async fn index_deadlines(&self) -> Result<bool> {
        let missing = format!(
            "{} WHERE {OWN_AND_PAUSED} AND NOT EXISTS (SELECT 1 FROM sandbox_deadlines \
             WHERE sandbox_id = id AND sandbox_epoch = epoch)",
            self.using("sandboxes_paused_on_node")
        );
        // What the sandbox's task has written meanwhile is newer, and stays.
        self.index_each(sql!(missing, self.node()), |it| Some(set_due(it, it.epoch))).await
    }

    /// Indexes the metadata of the sandboxes that an earlier release has created, on any node.
    pub async fn index_labels(&self) -> Result<()> {
        let missing = format!(
            "{} WHERE ended_at IS NULL AND metadata <> '{{}}' \
             AND NOT EXISTS (SELECT 1 FROM sandbox_labels WHERE sandbox_id = id)",
            self.using("sandboxes_labelled")
        );
        self.index_each(sql!(missing), add_labels).await.map(drop)
    }

    /// Runs a statement for each sandbox that `condition` selects. Returns whether there were any.
    async fn index_each(
        &self,
        condition: Sql,
        statement: fn(&SandboxRecord) -> Option<Sql>,
    ) -> Result<bool> {
        let mut after = String::new();
        loop {
            let text = format!("SELECT {COLUMNS} FROM sandboxes {}", condition.text).into();
            let mut sql = Sql { text, ..condition.clone() };
            sql.push(" AND id > ", &after).push(" ORDER BY id LIMIT ", INDEX_BATCH);
            let found = self.readers.all(sql, |row| self.decode_sandbox(row)).await?;
            let Some(last) = found.last() else {
                return Ok(!after.is_empty());
            };
            after = last.id.clone();
            self.quick.transact(found.iter().filter_map(statement).collect()).await?;
        }
    }
}
