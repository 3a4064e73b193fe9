//! `sandboxd export` and `sandboxd import`, which carry one template or snapshot in a file.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use sandboxd_api::operator_key_for;
use sandboxd_client::Client;
use walkdir::WalkDir;

use super::{print, require_root, single_thread};
use crate::backup::{Staging, pack, unpack};
use crate::config::Options;
use crate::data_dir::{DataDir, FIRST_TEAM};

#[derive(Debug, clap::Args)]
struct Target {
    #[command(flatten)]
    options: Options,
    /// The team that has it, or gets it
    #[arg(long, value_name = "NAME", default_value = FIRST_TEAM)]
    team: String,
}

#[derive(Debug, clap::Args)]
pub struct Export {
    #[command(flatten)]
    target: Target,
    /// A template or a snapshot, as name or name:tag
    name: String,
    /// A new file
    file: PathBuf,
}

#[derive(Debug, clap::Args)]
pub struct Import {
    #[command(flatten)]
    target: Target,
    /// A file that `sandboxd export` has made, and that you trust
    file: PathBuf,
    /// Its new name [default: the one that it had]
    #[arg(long)]
    name: Option<String>,
}

impl Target {
    fn open(&self) -> Result<(Client, Staging)> {
        require_root()?;
        sandboxd_store::check_name("a team", &self.team)?;
        let data = DataDir::existing(&self.options.load()?.data_dir)?;
        let key = operator_key_for(&data.operator_key()?, &self.team);
        Ok((Client::new(&data.endpoint()?.url, &key)?, Staging::create(&data.backup())?))
    }
}

impl Export {
    pub fn run(self) -> Result<()> {
        ensure!(!self.file.exists(), "{} exists already", self.file.display());
        let (client, staging) = self.target.open()?;
        let name = single_thread()?.block_on(client.export(&self.name))?;
        // The file gets its name only when it is whole.
        let path = std::path::absolute(&self.file)?;
        let unfinished = tempfile::tempdir_in(path.parent().unwrap_or(&path))
            .with_context(|| format!("creating {}", path.display()))?;
        pack(&staging.folder, &[], &unfinished.path().join("export"))?;
        std::fs::rename(unfinished.path().join("export"), &path)?;
        print::line(&format!("{} has {name}, with its memory, so keep it secret.", path.display()))
    }
}

impl Import {
    pub fn run(self) -> Result<()> {
        let (client, staging) = self.target.open()?;
        unpack(&self.file, &staging.folder)?;
        for entry in WalkDir::new(&staging.folder) {
            let entry = entry?;
            let is_plain = entry.file_type().is_file() || entry.file_type().is_dir();
            ensure!(is_plain, "{} is no export: it has links or devices", self.file.display());
        }
        rustix::fs::syncfs(std::fs::File::open(&staging.folder)?)?;
        print::line(&single_thread()?.block_on(client.import(self.name))?)
    }
}
