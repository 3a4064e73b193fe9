//! Pulling OCI images.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::RegistryLogin;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NewPull {
    pub image: String,
    /// It is not stored.
    pub image_registry: Option<RegistryLogin>,
}

/// A pull that is under way. It counts the compressed bytes of the layers that the team lacked.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Pull {
    pub image: String,
    pub done_bytes: u64,
    pub total_bytes: u64,
}
