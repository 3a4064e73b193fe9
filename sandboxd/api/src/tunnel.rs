//! Ways into a sandbox other than HTTP: plain TCP, and SSH.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

/// The value of a tunnel's `Upgrade` header.
pub const TUNNEL_PROTOCOL: &str = "tcp";

#[derive(Clone, Copy, Debug, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
pub struct TunnelPort {
    pub port: u16,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SshServer {
    /// A program in the sandbox. Run it with a login name as its argument, and it speaks SSH on its
    /// stdin and stdout. It lets that name in with no password, as the user that runs it.
    pub program: String,
}
