//! The certificate of the one port: the operator's, or one from a CA of our own.

mod local_ca;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use sandboxd_server::HTTP2;
use serde::Deserialize;
use tokio_rustls::TlsAcceptor;

use self::local_ca::LocalCa;
use crate::data_dir::DataDir;

/// A renewed certificate is served this soon, with no restart.
const RELOAD_INTERVAL: Duration = Duration::from_secs(5);
const REISSUE_INTERVAL: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
    /// Loopback may always use it.
    pub allow_http: bool,
}

#[derive(Debug)]
enum Source {
    Files { certificate: PathBuf, key: PathBuf },
    Local(Box<LocalCa>),
}

#[derive(Debug)]
struct Resolver {
    source: Source,
    current: Mutex<(Instant, Arc<CertifiedKey>)>,
}

/// Also returns the file of the local CA's certificate, if that is in use.
pub async fn acceptor(
    settings: &Settings,
    host: &str,
    data: &DataDir,
    store: &sandboxd_store::Store,
) -> Result<(TlsAcceptor, Option<PathBuf>)> {
    let (source, ca_file) = match (settings.certificate.clone(), settings.key.clone()) {
        (Some(certificate), Some(key)) => (Source::Files { certificate, key }, None),
        (None, None) => {
            let ca = LocalCa::open(data, host, store)
                .await
                .context("opening the local certificate authority")?;
            let file = ca.file.clone();
            (Source::Local(ca.into()), Some(file))
        }
        _ => bail!("tls.certificate and tls.key go together"),
    };
    let resolver = Resolver { current: (Instant::now(), source.load()?).into(), source };
    let mut config = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(resolver));
    config.alpn_protocols = vec![HTTP2.into(), b"http/1.1".into()];
    Ok((Arc::new(config).into(), ca_file))
}

impl Source {
    fn load(&self) -> Result<Arc<CertifiedKey>> {
        let (chain, key) = match self {
            Self::Local(ca) => ca.issue()?,
            Self::Files { certificate, key } => {
                let chain = CertificateDer::pem_slice_iter(&read(certificate)?)
                    .collect::<Result<Vec<_>, _>>()
                    .unwrap_or_default();
                ensure!(
                    !chain.is_empty(),
                    "{} (tls.certificate) holds no PEM certificate",
                    certificate.display()
                );
                let parsed = PrivateKeyDer::from_pem_slice(&read(key)?);
                (
                    chain,
                    parsed.with_context(|| {
                        format!("{} (tls.key) holds no unencrypted PEM key", key.display())
                    })?,
                )
            }
        };
        let pair = CertifiedKey::from_der(chain, key, &default_provider());
        Ok(pair.context("tls.key does not fit the first certificate in tls.certificate")?.into())
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let bytes = std::fs::read(path).with_context(|| format!("reading {}", path.display()))?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
}

impl ResolvesServerCert for Resolver {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        let (loaded_at, current) = &mut *self.current.lock();
        let interval = if matches!(self.source, Source::Local(_)) {
            REISSUE_INTERVAL
        } else {
            RELOAD_INTERVAL
        };
        if loaded_at.elapsed() > interval {
            *loaded_at = Instant::now();
            match self.source.load() {
                Ok(pair) => *current = pair,
                Err(error) => tracing::warn!("keeping the certificate that is in use: {error:#}"),
            }
        }
        Some(current.clone())
    }
}
