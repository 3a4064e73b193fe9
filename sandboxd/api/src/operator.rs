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

/// Has the daemon fill its folder for exports with a template or a snapshot, or take one from there.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Transfer {
    /// An import needs none, and then takes the name that was exported.
    pub name: Option<String>,
}
