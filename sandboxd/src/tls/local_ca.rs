//! A certificate authority that can vouch for one domain and nothing else, so that trusting it
//! risks no other site.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::Result;
use jiff::SignedDuration;
use jiff::tz::TimeZone;
use rcgen::{
    BasicConstraints, CertificateParams, CidrSubnet, DnType, ExtendedKeyUsagePurpose,
    GeneralSubtree, IsCa, Issuer, KeyPair, KeyUsagePurpose, NameConstraints, date_time_ymd,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use sandboxd_store::Store;

use crate::data_dir::DataDir;

const CA_DAYS: i64 = 20 * 365;
const LEAF_DAYS: i64 = 90;

#[derive(Debug)]
pub struct LocalCa {
    issuer: Issuer<'static, KeyPair>,
    host: String,
    /// Its certificate, for clients to trust.
    pub file: PathBuf,
}

impl LocalCa {
    pub fn open(data: &DataDir, host: &str) -> Result<Self> {
        let mut own = params(Vec::new(), &format!("sandboxd CA for {host}"), CA_DAYS)?;
        own.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        own.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        own.name_constraints = Some(NameConstraints {
            permitted_subtrees: vec![GeneralSubtree::DnsName(host.into())],
            excluded_subtrees: [CidrSubnet::V4([0; 4], [0; 4]), CidrSubnet::V6([0; 16], [0; 16])]
                .map(GeneralSubtree::IpAddress)
                .into(),
        });
        let [name, key_name] = file_names(host);
        let file = data.path(&name);
        if !file.exists() {
            let key = KeyPair::generate()?;
            data.write(&key_name, key.serialize_pem().as_bytes())?;
            data.write(&name, own.self_signed(&key)?.pem().as_bytes())?;
        }
        fs::set_permissions(&file, Permissions::from_mode(0o644))?;
        let key = KeyPair::from_pem(&fs::read_to_string(data.path(&key_name))?)?;
        Ok(Self { issuer: Issuer::new(own, key), host: host.into(), file })
    }

    /// Makes the cluster's first authority for this host every node's.
    pub async fn share(data: &DataDir, host: &str, store: &Store) -> Result<()> {
        Self::open(data, host)?;
        let names = file_names(host);
        let own = names.iter().map(|name| fs::read_to_string(data.path(name)));
        let own = serde_json::to_string(&own.collect::<Result<Vec<_>, _>>()?)?;
        let shared = store.secret(&format!("ca {host}"), &own).await?;
        let files: [String; 2] = serde_json::from_str(&shared)?;
        names.iter().zip(files).try_for_each(|(name, text)| data.write(name, text.as_bytes()))
    }

    pub fn issue(&self) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
        let mut leaf = params(
            vec![format!("*.{}", self.host), self.host.clone()],
            "sandboxd server",
            LEAF_DAYS,
        )?;
        leaf.use_authority_key_identifier_extension = true;
        leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = KeyPair::generate()?;
        Ok((
            vec![leaf.signed_by(&key, &self.issuer)?.into()],
            PrivateKeyDer::Pkcs8(key.serialize_der().into()),
        ))
    }
}

fn file_names(host: &str) -> [String; 2] {
    ["pem", "key"].map(|kind| format!("ca-{host}.{kind}"))
}

fn params(hosts: Vec<String>, name: &str, days: i64) -> Result<CertificateParams> {
    let day = |from_now: i64| {
        let date = TimeZone::UTC
            .to_datetime(jiff::Timestamp::now() + SignedDuration::from_hours(24 * from_now));
        date_time_ymd(date.year().into(), date.month().cast_unsigned(), date.day().cast_unsigned())
    };
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name.push(DnType::CommonName, name);
    (params.not_before, params.not_after) = (day(-1), day(days));
    Ok(params)
}
