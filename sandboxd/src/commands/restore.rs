//! `sandboxd restore`.

use std::path::PathBuf;

use anyhow::Result;

use super::{print, require_root, single_thread};
use crate::backup;
use crate::config::Options;

#[derive(Debug, clap::Args)]
pub struct Restore {
    #[command(flatten)]
    options: Options,
    /// A folder that `sandboxd backup` has made
    folder: PathBuf,
}

impl Restore {
    pub fn run(self) -> Result<()> {
        require_root()?;
        let config = self.options.load()?;
        let spinner = print::spinner("restoring the backup".into());
        let restored = single_thread()?.block_on(backup::restore(&config, &self.folder))?;
        drop(spinner);
        for id in restored.kept_volumes {
            print::line(&format!("The volume {id} has its files already, and keeps those."))?;
        }
        let manifest = restored.manifest;
        print::line(&format!("Restored as of {:.0}: {}.", manifest.taken_at, manifest.summary()))?;
        print::line("Now start the daemon.")
    }
}
