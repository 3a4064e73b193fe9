//! Backs up the data of a daemon or a cluster while it runs, and restores it. `docs/formats.md` describes a
//! backup's folder.

mod archive;
mod cluster;
mod create;
mod restore;
mod staging;

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use self::archive::{pack, unpack};
pub use self::create::create;
pub use self::restore::restore;
pub use self::staging::{Staging, keep_removing_abandoned};
use crate::config::Config;
use crate::data_dir::DataDir;

const FORMAT: u32 = 1;
const MANIFEST: &str = "backup.json";
const DATA_ARCHIVE: &str = "data.tar.zst";
const VOLUMES: &str = "volumes";
/// The database's name in the archive. It gets its real one last, so that no daemon takes half a
/// restore for a whole one.
const DATABASE_COPY: &str = "backup.db";

/// It is written last, so a backup that has it is whole.
#[derive(Debug, Serialize, Deserialize)]
pub struct Manifest {
    format: u32,
    pub taken_at: Timestamp,
    #[serde(default)]
    pub is_cluster: bool,
    pub templates: usize,
    pub snapshots: usize,
    pub paused_sandboxes: usize,
    /// Those whose latest state was in no snapshot.
    pub running_sandboxes: usize,
    /// The snapshots and templates that could not reach a cluster's bucket.
    #[serde(default)]
    pub left_out: Vec<String>,
    /// By their ids.
    pub volumes: Vec<String>,
}

impl Manifest {
    fn write(&self, folder: &Path) -> Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&serde_json::to_vec_pretty(self)?)?;
        rustix::fs::syncfs(&file)?;
        file.persist(folder.join(MANIFEST))?;
        Ok(File::open(folder)?.sync_all()?)
    }

    fn read(folder: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }
        let path = folder.join(MANIFEST);
        let bytes = match fs::read(&path) {
            Err(error)
                if [ErrorKind::NotFound, ErrorKind::NotADirectory].contains(&error.kind()) =>
            {
                bail!(
                    "{} is no backup, or an unfinished one: it lacks {MANIFEST}",
                    folder.display()
                )
            }
            read => read,
        };
        let parse = || {
            let bytes = bytes?;
            let Version { format } = serde_json::from_slice(&bytes)?;
            ensure!(format == FORMAT, "it has format {format}, not {FORMAT}; upgrade sandboxd");
            Ok(serde_json::from_slice(&bytes)?)
        };
        parse().with_context(|| format!("reading {}", path.display()))
    }

    /// What it has, as the end of a sentence.
    pub fn summary(&self) -> String {
        format!(
            "paused sandboxes: {}, templates: {}, snapshots: {}, volumes: {}",
            self.paused_sandboxes,
            self.templates,
            self.snapshots,
            self.volumes.len()
        )
    }
}

fn volume_archive(backup: &Path, id: &str) -> PathBuf {
    backup.join(VOLUMES).join(format!("{id}.tar.zst"))
}

fn volumes_folder(data: &DataDir, config: &Config) -> PathBuf {
    config.volumes.folder.clone().unwrap_or_else(|| data.volumes())
}
