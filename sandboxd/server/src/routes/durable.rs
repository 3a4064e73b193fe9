//! Which snapshots and templates have reached a cluster's bucket, and so outlive any node.

use std::collections::HashSet;

use sandboxd_store::SandboxRecord;

use crate::app::App;
use crate::error::ApiError;

/// Outside a cluster, every answer is None.
#[derive(Debug)]
pub struct Durable(Option<HashSet<String>>);

impl Durable {
    pub async fn among(app: &App, ids: Vec<&str>) -> Result<Self, ApiError> {
        Ok(Self(match &app.node {
            None => None,
            Some(_) if ids.is_empty() => Some(HashSet::new()),
            Some(_) => Some(app.store.durable_among(&ids).await?),
        }))
    }

    pub async fn among_sandboxes(app: &App, records: &[SandboxRecord]) -> Result<Self, ApiError> {
        Self::among(app, records.iter().filter_map(paused_in).collect()).await
    }

    pub fn has(&self, id: Option<&str>) -> Option<bool> {
        self.0.as_ref().map(|durable| id.is_some_and(|id| durable.contains(id)))
    }

    /// A running sandbox is never durable.
    pub fn has_sandbox(&self, record: &SandboxRecord) -> Option<bool> {
        self.has(paused_in(record))
    }
}

fn paused_in(record: &SandboxRecord) -> Option<&str> {
    record.paused.as_ref().and(record.base.as_ref()).map(|base| base.snapshot.as_str())
}
