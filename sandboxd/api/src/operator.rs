//! What root on a daemon's host uses to act for any team.

use serde::{Deserialize, Serialize};

/// The API key with which the operator acts for a team.
pub fn operator_key_for(operator_key: &str, team: &str) -> String {
    format!("{operator_key}:{team}")
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TeamFilter {
    /// Only the teams that have a sandbox whose id starts like this.
    pub sandbox: Option<String>,
}
