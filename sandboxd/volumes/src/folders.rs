//! The folder that has a folder for each volume. `docs/formats.md` describes those. All of this
//! blocks, since it may lie on a network file system.

use std::fs::{self, DirBuilder, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sandboxd_volume_server::{FILES, TRASH, set_up_top_folder};

const VERSION_FILE: &str = "format";
const VERSION: &str = "1\n";
const IMAGE: &str = "dataset.erofs";

#[derive(Clone, Debug)]
pub struct Folders(pub PathBuf);

impl Folders {
    pub fn of(&self, id: &str) -> PathBuf {
        self.0.join(id)
    }

    pub fn image(&self, id: &str) -> PathBuf {
        self.of(id).join(IMAGE)
    }

    pub fn create(&self, id: &str, uid: u32) -> Result<()> {
        let (folder, mut private) = (self.of(id), DirBuilder::new());
        let mut create = || {
            private.mode(0o700).create(&folder)?;
            for name in [FILES, TRASH] {
                private.create(folder.join(name))?;
            }
            set_up_top_folder(&folder.join(FILES))
                .context("its file system must have extended attributes (volumes.folder)")?;
            for name in [FILES, TRASH] {
                chown(folder.join(name), Some(uid), Some(uid))?;
            }
            File::create(folder.join(VERSION_FILE))?.write_all(VERSION.as_bytes())?;
            let written = [FILES, TRASH, VERSION_FILE, ".", ".."].map(|name| folder.join(name));
            anyhow::Ok(written.iter().try_for_each(|path| File::open(path)?.sync_all())?)
        };
        let created = create().inspect_err(|_| drop(self.remove(id)));
        created.with_context(|| format!("creating {}", folder.display()))
    }

    /// Checks the volume's format, and returns the uid that its server must have.
    pub fn owner(&self, id: &str) -> Result<u32> {
        let folder = self.of(id);
        let version = fs::read_to_string(folder.join(VERSION_FILE)).with_context(|| {
            format!("opening {}; is volumes.folder the one that has it?", folder.display())
        })?;
        ensure!(version == VERSION, "the volume has format {}; upgrade sandboxd", version.trim());
        let uid = fs::symlink_metadata(folder.join(FILES))?.uid();
        ensure!(uid != 0, "the files in {} must not belong to root", folder.display());
        Ok(uid)
    }

    pub fn has_files(&self, id: &str) -> Result<bool> {
        Ok(fs::exists(self.of(id).join(VERSION_FILE))?)
    }

    /// Its server must have emptied it.
    pub fn remove(&self, id: &str) -> Result<()> {
        let folder = self.of(id);
        let remove = || {
            // Without this file, no further server is started.
            ignore_missing(fs::remove_file(folder.join(VERSION_FILE)))?;
            for entry in fs::read_dir(&folder)? {
                let entry = entry?;
                let remove: fn(&Path) -> _ = match entry.file_type()?.is_dir() {
                    true => |path| fs::remove_dir(path),
                    false => |path| fs::remove_file(path),
                };
                remove(&entry.path())?;
            }
            fs::remove_dir(&folder)
        };
        ignore_missing(remove()).with_context(|| format!("removing {}", folder.display()))
    }

    pub fn free_bytes(&self) -> u64 {
        rustix::fs::statvfs(&self.0).map_or(0, |it| it.f_bavail.saturating_mul(it.f_frsize))
    }
}

fn ignore_missing(result: std::io::Result<()>) -> std::io::Result<()> {
    result.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
