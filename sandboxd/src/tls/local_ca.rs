//! A certificate authority that can vouch for one domain and nothing else, so that trusting it
//! risks no other site.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::Result;
use rcgen::{
    BasicConstraints, CidrSubnet, ExtendedKeyUsagePurpose, GeneralSubtree, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, NameConstraints,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use sandboxd_net::egress::certificate_params as params;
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
    /// Its key lies in the database, so all nodes of a cluster have the same.
    pub async fn open(data: &DataDir, host: &str, store: &Store) -> Result<Self> {
        let mut own = params(Vec::new(), &format!("sandboxd CA for {host}"), CA_DAYS)?;
        own.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        own.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        own.name_constraints = Some(NameConstraints {
            permitted_subtrees: vec![GeneralSubtree::DnsName(host.into())],
            excluded_subtrees: [CidrSubnet::V4([0; 4], [0; 4]), CidrSubnet::V6([0; 16], [0; 16])]
                .map(GeneralSubtree::IpAddress)
                .into(),
        });
        // The first release kept both in files.
        let [name, key_name] = ["pem", "key"].map(|kind| format!("ca-{host}.{kind}"));
        let proposal = match [&name, &key_name].map(|it| fs::read_to_string(data.path(it))) {
            [Ok(certificate), Ok(key)] => [certificate, key],
            _ => {
                let key = KeyPair::generate()?;
                [own.self_signed(&key)?.pem(), key.serialize_pem()]
            }
        };
        let stored =
            store.shared_secret(&format!("ca {host}"), &serde_json::to_string(&proposal)?).await?;
        let [certificate, key]: [String; 2] = serde_json::from_str(&stored)?;
        let file = data.path(&name);
        if fs::read_to_string(&file).ok().as_ref() != Some(&certificate) {
            data.write(&name, certificate.as_bytes())?;
        }
        fs::set_permissions(&file, Permissions::from_mode(0o644))?;
        if data.path(&key_name).exists() {
            fs::remove_file(data.path(&key_name))?;
        }
        Ok(Self { issuer: Issuer::new(own, KeyPair::from_pem(&key)?), host: host.into(), file })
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
