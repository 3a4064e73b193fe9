//! `sandboxd ssh-config`.

use std::fs::{self, DirBuilder};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

use super::proxy::Credentials;
use super::{DEFAULT_USER, SUFFIX, options};
use crate::daemon::LocalDaemon;
use crate::print;
use crate::teams::Teams;

#[derive(Debug, clap::Args)]
pub struct SshConfig {
    /// The file of settings; ours go to the folder `sandboxd` beside it [default: ~/.ssh/config]
    #[arg(short = 'F', long, value_name = "FILE")]
    file: Option<PathBuf>,
}

impl SshConfig {
    pub async fn run(self, teams: &Teams<impl LocalDaemon>) -> Result<()> {
        let client = teams.own()?;
        client.check_key().await?;
        let file = self.file.or_else(|| Some(std::env::home_dir()?.join(".ssh/config")));
        let file = std::path::absolute(file.context("there is no home folder; give --file")?)?;
        let folder = file.with_file_name("sandboxd");
        let created = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
        created.with_context(|| format!("creating {}", folder.display()))?;

        // An editor that starts ssh has none of the shell's variables.
        let (credentials, (url, key)) = (folder.join("credentials.json"), client.credentials());
        let saved = Credentials { url: url.into(), key: key.into() };
        replace(&credentials, &serde_json::to_vec(&saved)?)?;
        let (own, options) = (folder.join("config"), options(Some(&credentials))?.join("\n    "));
        let text = format!(
            "# `sandboxd ssh-config` writes this file.\n\
             Host *{SUFFIX}\n    User {DEFAULT_USER}\n    {options}\n"
        );
        replace(&own, text.as_bytes())?;
        include(&file, &own)?;
        print::line(&format!(
            "`ssh ID{SUFFIX}` now reaches a sandbox of {url}. The API key is saved in {}.",
            credentials.display()
        ))
    }
}

/// The line goes first, since below a `Host` line it would apply only to that host.
fn include(file: &Path, own: &Path) -> Result<()> {
    // It may be a link into a repository of settings.
    let file = fs::canonicalize(file).unwrap_or(file.into());
    let old = match fs::read(&file) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        read => read.with_context(|| format!("reading {}", file.display()))?,
    };
    let path = own.to_string_lossy().replace('\\', r"\\").replace('"', r#"\""#);
    let line = format!("Include \"{path}\"");
    if old.split(|&byte| byte == b'\n').any(|it| it.trim_ascii() == line.as_bytes()) {
        return Ok(());
    }
    replace(&file, &[line.as_bytes(), b"\n\n", &old].concat())
}

/// Only the owner can read the new file. A failure leaves the old one as it is.
fn replace(path: &Path, content: &[u8]) -> Result<()> {
    let write = || -> Result<()> {
        let mut new = NamedTempFile::new_in(path.parent().context("it has no folder")?)?;
        new.write_all(content)?;
        new.as_file().sync_all()?;
        Ok(new.persist(path).map(drop)?)
    };
    write().with_context(|| format!("writing {}", path.display()))
}
