//! Secrets, which sandboxes use without seeing them.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NewSecret {
    /// 1 to 128 letters, digits, `-` and `_`. It is stored in lower case.
    pub name: String,
    pub value: String,
    pub metadata: Option<BTreeMap<String, String>>,
    /// If true, it is used through a random placeholder, and never through its name.
    pub randomized_placeholder: Option<bool>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SecretUpdate {
    pub value: String,
    /// If this is left out, it keeps what it has.
    pub metadata: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
pub struct SecretOptions {
    /// The default is true.
    pub include_placeholder: Option<bool>,
}

/// No answer has a secret's value.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Secret {
    #[serde(rename = "secretID")]
    pub secret_id: String,
    pub name: String,
    pub current_version: u32,
    pub metadata: BTreeMap<String, String>,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
    pub randomized_placeholder: bool,
    /// What stands for it in a rule's header. A read-only key doesn't get this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub placeholder: Option<String>,
}
