//! What a team's egress process needs in order to open TLS and to add secrets.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, OnceLock};

use data_encoding::BASE64;
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::{Deserialize, Serialize};

use super::authority::Authority;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Credentials {
    /// The team's certificate authority and its key, in PEM.
    pub authority: Option<String>,
    /// The authorities that servers are checked against, in PEM.
    pub roots: String,
    /// By reference, those that the team's guests may use. One that doesn't exist is none.
    pub secrets: BTreeMap<String, Option<Secret>>,
    /// Tells the daemon whether the secrets are still current.
    pub version: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Secret {
    pub name: String,
    pub value: String,
}

impl std::fmt::Debug for Credentials {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("Credentials")
    }
}

impl std::fmt::Debug for Secret {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.debug_tuple("Secret").field(&self.name).finish()
    }
}

/// The same, ready for use.
pub(super) struct Loaded {
    pub authority: Authority,
    pub roots: Arc<RootCertStore>,
    pub secrets: BTreeMap<String, Option<Secret>>,
}

impl Loaded {
    pub fn read(file: impl io::Read) -> anyhow::Result<Self> {
        let given: Credentials = serde_json::from_reader(io::BufReader::new(file))?;
        let authority = Authority::open(&given.authority.unwrap_or_default())?;
        Ok(Self { authority, roots: parse_roots(&given.roots).into(), secrets: given.secrets })
    }
}

pub(super) fn parse_roots(pem: &str) -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem.as_bytes()).flatten());
    roots
}

/// The authorities that this host trusts, in PEM. The first call reads files.
pub fn host_roots() -> &'static str {
    static ROOTS: OnceLock<String> = OnceLock::new();
    ROOTS.get_or_init(|| {
        let found = rustls_native_certs::load_native_certs();
        if found.certs.is_empty() {
            tracing::warn!("this host trusts no certificate authority; install ca-certificates");
        }
        let pem = |der: &CertificateDer| {
            let lines: Vec<_> = der.chunks(48).map(|line| BASE64.encode(line)).collect();
            format!(
                "-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n",
                lines.join("\n")
            )
        };
        found.certs.iter().map(pem).collect()
    })
}
