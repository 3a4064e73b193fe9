//! `sandboxd backup`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use futures_util::future::select_all;
use tokio::signal::unix::{SignalKind, signal};

use super::{print, single_thread};
use crate::backup;
use crate::config::Options;

#[derive(Debug, clap::Args)]
pub struct Backup {
    #[command(flatten)]
    options: Options,
    /// A new folder for the backup, best on another disk
    folder: PathBuf,
}

impl Backup {
    pub fn run(self) -> Result<()> {
        let (config, runtime) = (self.options.load()?, single_thread()?);
        let spinner = print::spinner("taking the backup".into());
        let created = runtime.block_on(async {
            let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];
            let mut signals = kinds.map(signal).into_iter().collect::<Result<Vec<_>, _>>()?;
            // Cancelling it removes its files.
            tokio::select! {
                created = backup::create(&config, &self.folder) => created,
                _ = select_all(signals.iter_mut().map(|it| Box::pin(it.recv()))) => {
                    bail!("the backup was interrupted")
                }
            }
        });
        runtime.shutdown_background();
        drop(spinner);
        let manifest = created?;
        print::line(&format!("{} has {}.", self.folder.display(), manifest.summary()))?;
        if manifest.running_sandboxes > 0 {
            print::line(&format!(
                "Running sandboxes, which it has only as of their last pause, if any: {}.",
                manifest.running_sandboxes
            ))?;
        }
        for name in &manifest.left_out {
            print::line(&format!("It lacks {name}, which has not reached the bucket."))?;
        }
        if config.encryption_key_file.is_some() {
            print::line("It lacks the key in encryption_key_file, which a restore needs.")?;
        }
        print::line("It has keys and guests' memory, so keep it secret.")
    }
}
