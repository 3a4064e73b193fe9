//! Lists that come in pages.

use serde::{Deserialize, Serialize};
use utoipa::IntoParams;

/// The answer has this header if there is another page.
pub const NEXT_TOKEN_HEADER: &str = "x-next-token";

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
pub struct Paging {
    /// From 1 to 100, which is the default.
    pub limit: Option<u32>,
    /// The header `X-Next-Token` of the page before.
    pub next_token: Option<String>,
}
