//! `sandboxd env`.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::{open_database, single_thread};
use crate::config::Options;
use crate::data_dir::DataDir;

const URLS: [&str; 3] = ["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"];
const BUNDLE: &str = "ca-bundle.pem";

#[derive(Debug, clap::Args)]
pub struct Env {
    #[command(flatten)]
    options: Options,
    /// Use https://api.<domain> and https://<port>-<id>.<domain>, as clients do on E2B
    #[arg(long)]
    https: bool,
}

impl Env {
    pub fn run(self) -> Result<()> {
        let config = self.options.load()?;
        let data = DataDir::existing(&config.data_dir)?;
        let (endpoint, key, mut out) = (data.endpoint()?, data.first_key()?, std::io::stdout());
        // A cluster's node can be asked without its config, and then has no database to ask.
        if data.has_database() || config.database_url.is_some() {
            let find =
                async { anyhow::Ok(open_database(&config).await?.key(key.as_bytes()).await?) };
            match single_thread()?.block_on(find) {
                Ok(Some(key))
                    if key.options.expires_at.is_none_or(|at| at > sandboxd_store::now()) => {}
                Ok(_) => bail!(
                    "the key in {0} has been removed, or has expired; put another there with \
                     `sandboxd key create > {0}`",
                    data.path("api-key").display()
                ),
                Err(error) => eprintln!("warning: the key could not be checked: {error:#}"),
            }
        }
        let (mut variables, mut url) = (Vec::new(), endpoint.url);
        if self.https {
            url = format!("https://api.{}", endpoint.domain);
            writeln!(out, "unset {}", URLS.join(" "))?;
        } else {
            variables.extend(URLS.map(|name| (name, url.clone())));
        }
        // Some of E2B's clients reach a sandbox's ports by HTTPS, whatever the API's URL is.
        if let Some(ca) = endpoint.ca_file {
            variables.push(("SSL_CERT_FILE", bundle(&data, &ca)?.display().to_string()));
            variables.push(("NODE_EXTRA_CA_CERTS", ca.display().to_string()));
        }
        // Without the domain, E2B's clients would send to E2B's cloud whatever has no URL of its
        // own.
        variables.extend([
            ("E2B_DOMAIN", endpoint.domain),
            ("E2B_API_KEY", key.clone()),
            ("SANDBOXD_URL", url),
            ("SANDBOXD_API_KEY", key),
        ]);
        for (name, value) in variables {
            writeln!(out, "export {name}={}", shlex::try_quote(&value)?)?;
        }
        Ok(())
    }
}

/// `SSL_CERT_FILE` replaces the system's authorities, so this file has those too.
fn bundle(data: &DataDir, ca: &Path) -> Result<PathBuf> {
    let ours = fs::read_to_string(ca)?;
    let system =
        openssl_probe::probe().cert_file.map(fs::read_to_string).transpose()?.unwrap_or_default();
    let both = format!("{}\n{ours}", system.replace(&ours, "").trim_end());
    if fs::read_to_string(data.path(BUNDLE)).ok().as_ref() != Some(&both) {
        data.write(BUNDLE, both.as_bytes())?;
        fs::set_permissions(data.path(BUNDLE), Permissions::from_mode(0o644))?;
    }
    Ok(data.path(BUNDLE))
}
