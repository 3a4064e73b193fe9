//! A team's quotas.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// What a team uses and may use, on all nodes together.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Quotas {
    /// Those that run. A build counts as one.
    pub sandboxes: Quota,
    /// Their vCPUs, added up.
    pub cpus: Quota,
    /// Their sizes in MiB, added up.
    #[serde(rename = "memoryMB")]
    pub memory_mb: Quota,
    /// Its snapshots, sandboxes, templates and build cache. If the operator has set no quota, the
    /// limit follows the free space of the node that answers.
    pub storage_bytes: Quota,
    /// The templates that its sandboxes and snapshots use in another size than their own. Each
    /// size of each template counts once.
    pub variants: Quota,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct Quota {
    pub used: u64,
    /// Null if there is none.
    #[schema(required)]
    pub limit: Option<u64>,
}
