//! What the operator gives every step: a proxy, package mirrors and CAs. They reach a step by its
//! variables and by files in the guest's memory, so no template keeps them.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use sandboxd_common::BuildSettings;

use crate::archive::Archive;

pub const FOLDER: &str = "/dev/shm/.sandboxd-build";
/// Those that OpenSSL, Go, curl, git, pip, Requests, Node, Cargo and conda read.
const CA_VARIABLES: [&str; 8] = [
    "CARGO_HTTP_CAINFO",
    "CONDA_SSL_VERIFY",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
];

pub struct OperatorSettings {
    pub env: BTreeMap<String, String>,
    /// What goes in [`FOLDER`].
    pub files: Option<Archive>,
}

impl OperatorSettings {
    pub async fn read(settings: &BuildSettings) -> Result<Self> {
        let Some(path) = &settings.ca_file else {
            return Ok(Self { env: settings.env.clone(), files: None });
        };
        let certificates = tokio::fs::read(path).await.context("reading builds.ca_file")?;
        let (bundle, mut files) = (format!("{FOLDER}/ca.pem"), Archive::new());
        files.add_file("ca.pem", &certificates)?;
        files.add_file("apt.conf", format!("Acquire::https::CAInfo \"{bundle}\";\n").as_bytes())?;
        let mut env = BTreeMap::from(CA_VARIABLES.map(|name| (name.to_owned(), bundle.clone())));
        env.insert("APT_CONFIG".into(), format!("{FOLDER}/apt.conf"));
        env.extend(settings.env.clone());
        Ok(Self { env, files: Some(files) })
    }
}
