//! The steps of sandboxes' histories. Only a sandbox whose spec has `history` has any.

use std::collections::BTreeMap;

use jiff::Timestamp;
use sandboxd_api::StepKind;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::sql::{Row, Sql, sql};
use crate::{Keep, SandboxRecord, Store};

/// Of earlier steps, only those with checkpoints are kept.
const KEPT_STEPS: u32 = 1000;
/// True while the sandbox `$1` lives, and is the node `$2`'s in the epoch `$3`.
const IS_OWNED: &str = "EXISTS (SELECT 1 FROM sandboxes WHERE id = $1 AND node = $2 AND epoch = $3 \
    AND ended_at IS NULL)";

#[derive(Clone, Debug, PartialEq)]
pub struct StepRecord {
    pub number: u32,
    pub checkpoint: Option<Checkpoint>,
    pub details: StepDetails,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Checkpoint {
    pub snapshot_id: String,
    pub build_id: String,
}

/// This is stored as JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepDetails {
    pub kind: StepKind,
    pub description: String,
    pub exit_code: Option<i32>,
    pub at: Timestamp,
    pub parent: Option<u32>,
    /// That of the VM whose state the checkpoint has.
    pub lease: String,
    pub keep: Keep,
    pub error: Option<String>,
    /// The size of each file of its checkpoint, by a name that is the same wherever it is shared.
    pub files: BTreeMap<String, u64>,
}

impl StepDetails {
    pub fn new(kind: StepKind, description: String) -> Self {
        let (at, keep, files) = (crate::now(), Keep::Memory, BTreeMap::new());
        Self {
            kind,
            description,
            exit_code: None,
            at,
            parent: None,
            lease: String::new(),
            keep,
            error: None,
            files,
        }
    }
}

impl Store {
    /// Oldest first.
    pub async fn steps(&self, sandbox: &str) -> Result<Vec<StepRecord>> {
        self.steps_where(sql!("TRUE", sandbox)).await
    }

    /// The last step, and before it those that have checkpoints.
    pub async fn steps_to_thin(&self, sandbox: &str) -> Result<Vec<StepRecord>> {
        let last = "SELECT MAX(number) FROM sandbox_steps WHERE sandbox_id = $1";
        self.steps_where(sql!(format!("snapshot_id IS NOT NULL OR number = ({last})"), sandbox))
            .await
    }

    pub async fn step(&self, sandbox: &str, number: u32) -> Result<Option<StepRecord>> {
        Ok(self.steps_where(sql!("number = $2", sandbox, number)).await?.pop())
    }

    async fn steps_where(&self, Sql { text, values }: Sql) -> Result<Vec<StepRecord>> {
        let text = format!(
            "SELECT number, snapshot_id, build_id, details FROM sandbox_steps \
             WHERE sandbox_id = $1 AND ({text}) ORDER BY number"
        );
        let decode = |row: &Row| {
            let ids = row.optional("snapshot_id")?.zip(row.optional("build_id")?);
            Ok(StepRecord {
                number: row.get("number")?,
                checkpoint: ids.map(|(snapshot_id, build_id)| Checkpoint { snapshot_id, build_id }),
                details: self.decrypt_json(row, "details")?,
            })
        };
        self.readers.all(Sql { text: text.into(), values }, decode).await
    }

    /// Adds steps or replaces them, all or none. Their snapshots' files must be synced before this.
    pub async fn put_steps(&self, record: &SandboxRecord, steps: &[StepRecord]) -> Result<()> {
        let SandboxRecord { id, node, epoch, team, .. } = record;
        let put = format!(
            "INSERT INTO sandbox_steps SELECT $1, $4, $5, $6, $7, $8 WHERE {IS_OWNED} \
             ON CONFLICT (sandbox_id, number) DO UPDATE SET snapshot_id = $6, build_id = $7, details = $8"
        );
        let mut statements = Vec::new();
        for StepRecord { number, checkpoint, details } in steps {
            let (snapshot, build) =
                checkpoint.as_ref().map(|it| (&it.snapshot_id, &it.build_id)).unzip();
            let details = self.always_encrypt(serde_json::to_string(details)?)?;
            statements.push(sql!(
                put.clone(),
                id,
                node,
                epoch,
                number,
                team,
                snapshot,
                build,
                details
            ));
        }
        if let Some(old) = steps.iter().filter_map(|it| it.number.checked_sub(KEPT_STEPS)).max() {
            let forget = "DELETE FROM sandbox_steps WHERE sandbox_id = $1 AND number <= $2 \
                AND snapshot_id IS NULL";
            statements.push(sql!(forget, id, old));
        }
        self.durable.transact(statements).await.map(drop)
    }

    pub async fn delete_steps(&self, record: &SandboxRecord) -> Result<()> {
        let sql = format!("DELETE FROM sandbox_steps WHERE sandbox_id = $1 AND {IS_OWNED}");
        self.durable.run(sql!(sql, record.id, record.node, record.epoch)).await.map(drop)
    }
}
