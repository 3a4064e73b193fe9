//! What every handler is given.

use std::sync::Arc;

use sandboxd_engine::Engine;
use tokio_rustls::TlsAcceptor;

pub struct App {
    pub engine: Arc<Engine>,
    /// Sandboxes' ports are at `<port>-<id>.<domain>`.
    pub domain: String,
    pub tls: TlsAcceptor,
    /// Whether clients other than those on loopback may use plain HTTP.
    pub allow_http: bool,
    /// Signs upload URLs. Outside a cluster, each start of the daemon has a new one.
    pub signing_key: [u8; 32],
}

impl std::fmt::Debug for App {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("App").field("domain", &self.domain).finish_non_exhaustive()
    }
}
