//! The index of sandboxes' metadata. A label is a hash of a team and of one key with its value, so
//! it only narrows a search: the metadata itself decides.

use sha2::{Digest, Sha256};

use crate::error::Result;
use crate::sql::{Sql, sql};
use crate::{SandboxRecord, Store, TeamId};

/// A sandbox with more pairs than this has the single label [`wildcard`].
const MAX_LABELS: usize = 32;
/// Labels that this many sandboxes have count as equally common.
const COMMON: u32 = 500;

fn hash(parts: &[&str]) -> i64 {
    let digest = Sha256::digest(serde_json::to_vec(parts).expect("they are strings"));
    i64::from_le_bytes(digest.as_chunks().0[0])
}

pub(crate) fn label(team: &TeamId, key: &str, value: &str) -> i64 {
    hash(&[team.as_str(), key, value])
}

/// The label of a team's sandboxes that every search must look at.
pub(crate) fn wildcard(team: &TeamId) -> i64 {
    hash(&[team.as_str()])
}

/// The statement that indexes a sandbox's metadata, if it has any.
pub(crate) fn add_labels(record: &SandboxRecord) -> Option<Sql> {
    let (team, metadata) = (&record.team, &record.spec.metadata);
    let labels = match metadata.len() {
        0 => return None,
        1..=MAX_LABELS => metadata.iter().map(|(key, value)| label(team, key, value)).collect(),
        _ => vec![wildcard(team)],
    };
    let mut sql = sql!("INSERT INTO sandbox_labels VALUES ", record.id, record.started_at);
    for (index, label) in labels.into_iter().enumerate() {
        sql.push(if index == 0 { "($1, " } else { ", ($1, " }, label).text += ", $2)";
    }
    sql.text += " ON CONFLICT DO NOTHING";
    Some(sql)
}

impl Store {
    /// The one of these labels that the fewest sandboxes have.
    pub(crate) async fn rarest_label(&self, labels: &[i64]) -> Result<Option<i64>> {
        if labels.len() < 2 {
            return Ok(labels.first().copied());
        }
        let count = "SELECT COUNT(*) AS count \
            FROM (SELECT 1 FROM sandbox_labels WHERE label = $1 LIMIT $2) AS found";
        let mut counts = Vec::new();
        for &label in labels {
            counts.push((self.readers.count(sql!(count, label, COMMON)).await?, label));
        }
        Ok(counts.into_iter().min().map(|(_, label)| label))
    }
}
