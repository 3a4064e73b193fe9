//! A team's certificate authority, which only that team's guests trust.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, date_time_ymd,
};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::CertifiedKey;

const END_OF_CERTIFICATE: &str = "-----END CERTIFICATE-----\n";
const AUTHORITY_DAYS: i64 = 30 * 365;
const LEAF_DAYS: i64 = 30;
const REISSUE_AFTER: SignedDuration = SignedDuration::from_hours(24);
const MAX_CACHED: usize = 256;

pub(super) struct Authority {
    issuer: Issuer<'static, KeyPair>,
    issued: Mutex<HashMap<String, (Timestamp, Arc<CertifiedKey>)>>,
}

/// Its certificate and then its key, in PEM.
pub fn new_authority() -> Result<String> {
    let key = KeyPair::generate()?;
    Ok(own_params()?.self_signed(&key)?.pem() + &key.serialize_pem())
}

/// The part that guests may see.
pub fn certificate_of(authority: &str) -> &str {
    authority.find(END_OF_CERTIFICATE).map_or("", |at| &authority[..at + END_OF_CERTIFICATE.len()])
}

impl Authority {
    pub fn open(pem: &str) -> Result<Self> {
        let key = KeyPair::from_pem(&pem[certificate_of(pem).len()..])?;
        Ok(Self { issuer: Issuer::new(own_params()?, key), issued: Mutex::default() })
    }

    pub fn certificate_for(&self, host: &str) -> Result<Arc<CertifiedKey>> {
        let now = Timestamp::now();
        if let Some((at, found)) = self.issued.lock().get(host)
            && now.duration_since(*at).abs() < REISSUE_AFTER
        {
            return Ok(found.clone());
        }
        let (mut leaf, key) =
            (params(vec![host.into()], "sandboxd", LEAF_DAYS)?, KeyPair::generate()?);
        leaf.use_authority_key_identifier_extension = true;
        leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let chain = vec![leaf.signed_by(&key, &self.issuer)?.into()];
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        let made = Arc::new(CertifiedKey::from_der(chain, key, &default_provider())?);
        let mut issued = self.issued.lock();
        if issued.len() == MAX_CACHED {
            issued.clear();
        }
        issued.insert(host.into(), (now, made.clone()));
        Ok(made)
    }
}

/// Stored authorities have this name, so it can't change.
fn own_params() -> Result<CertificateParams> {
    let mut own = params(Vec::new(), "sandboxd egress CA", AUTHORITY_DAYS)?;
    own.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    own.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    Ok(own)
}

/// For a certificate that is valid from yesterday.
pub fn params(hosts: Vec<String>, name: &str, days: i64) -> Result<CertificateParams> {
    let day = |from_now: i64| {
        let time = Timestamp::now() + SignedDuration::from_hours(24 * from_now);
        let date = jiff::tz::TimeZone::UTC.to_datetime(time);
        date_time_ymd(date.year().into(), date.month().cast_unsigned(), date.day().cast_unsigned())
    };
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name.push(DnType::CommonName, name);
    (params.not_before, params.not_after) = (day(-1), day(days));
    Ok(params)
}
