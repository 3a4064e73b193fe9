//! `sandboxd rotate`. It forgets a key, and the next daemon to start makes another.

use anyhow::{Result, ensure};

use super::{open_database, print, single_thread};
use crate::config::Options;

#[derive(Debug, clap::Args)]
pub struct Rotate {
    #[command(flatten)]
    options: Options,
    key: Key,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Key {
    /// The local certificate authority, which clients trust for HTTPS
    Ca,
    /// The key by which a cluster's nodes know each other
    Peers,
}

impl Rotate {
    pub fn run(self) -> Result<()> {
        let config = self.options.load()?;
        ensure!(self.key == Key::Ca || config.database_url.is_some(), "only a cluster has peers");
        let (names, next) = match self.key {
            Key::Ca => (
                "ca %",
                "Restart the daemon, or each node, and give clients the new ca-<domain>.pem.",
            ),
            Key::Peers => {
                ("peers", "Restart all nodes together. Until then, they use the old key.")
            }
        };
        let forget =
            async { anyhow::Ok(open_database(&config).await?.forget_shared_secrets(names).await?) };
        single_thread()?.block_on(forget)?;
        print::line(next)
    }
}
