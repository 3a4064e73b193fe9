//! A sandbox's outbound traffic.
//!
//! ```text
//! guest -- tap -- tproxy -- sockets in the namespace == egress process == sockets on the host
//! ```
//!
//! The root daemon only opens the sockets and passes them on, with the sandbox's rules. Each team
//! has an unprivileged process, which parses whatever its guests send, applies the rules, adds the
//! team's secrets and makes the outbound connections.

mod authority;
mod by_name;
mod client;
mod credentials;
mod dial;
mod dns;
mod filter;
mod http;
mod injection;
mod intercept;
mod mask;
mod ping;
mod proxy;
mod raw;
mod relay;
mod report;
mod rules;
mod sandbox;
mod server;
mod sniff;
mod tcp;
mod throttle;
mod udp;
mod window;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

pub use authority::{certificate_of, new_authority, params as certificate_params};
pub use by_name::dial_by_name;
pub use client::{Attachment, CredentialsChange, Egress, TeamEgress};
pub use credentials::{Credentials, Secret, host_roots};
pub use dns::Resolver;
pub use filter::AddressFilter;
pub use injection::{Injection, RANDOM_PREFIX, has_random_placeholder, placeholder};
pub use proxy::{HttpProxy, SocksProxy, SocksTls};
pub use report::{Activity, Protocol, Report};
pub use rules::Rules;
pub use server::serve;

/// The daemon's messages to an egress process, after its settings.
#[derive(Debug, Serialize, Deserialize)]
enum Order {
    /// Carries the sandbox's own channel and its four sockets. A build's guest has no id.
    Attach { id: Option<String>, rules: Box<Rules> },
    /// Carries a file with the [`Credentials`], and a socket to close once they are in force.
    UseCredentials,
}

/// How many of a guest's connections to its browser may wait in each queue along the way.
const MAX_BROWSER_CONNECTIONS: usize = 32;

/// The messages from the egress process on a sandbox's channel.
#[derive(Debug, Serialize, Deserialize)]
enum Notice {
    RulesInForce,
    /// Carries a connection that the guest has made to its browser's address.
    #[serde(rename = "Caller")]
    BrowserConnection,
}

/// The operator's settings, which no sandbox's own rules can loosen.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Private ranges that sandboxes may reach all the same.
    pub allow: Vec<IpNet>,
    /// Ranges that no sandbox may reach. This overrides `allow`.
    pub deny: Vec<IpNet>,
    /// If empty, the servers in `/etc/resolv.conf` are used.
    pub dns_servers: Vec<std::net::IpAddr>,
    /// The limit on each sandbox's concurrent TCP connections, UDP flows and DNS queries together.
    pub max_connections: std::num::NonZeroU32,
    /// The bandwidth limit for each sandbox, in each direction.
    pub max_mbit_per_second: std::num::NonZeroU32,
    /// All traffic leaves through this, except that for the ranges in `allow`.
    pub proxy: Option<HttpProxy>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            allow: Vec::new(),
            deny: Vec::new(),
            dns_servers: Vec::new(),
            max_connections: 512.try_into().expect("not zero"),
            max_mbit_per_second: 1000.try_into().expect("not zero"),
            proxy: None,
        }
    }
}
