//! A folder of whole files by their ids, each with its tables beside it. They are hard links to
//! the files of templates and snapshots, and so take next to no room of their own.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::chunk::{self, Blocks, TABLE_BYTES};

pub const TABLES: &str = ".tables";
pub const INDEX: &str = ".json";
/// Ends the name of a file that the pager is still fetching.
pub const PART: &str = ".part";

#[derive(Clone, Debug)]
pub struct FileStore(pub PathBuf);

impl FileStore {
    pub fn path(&self, id: &str, suffix: &str) -> PathBuf {
        self.0.join(format!("{id}{suffix}"))
    }

    /// Reads the `wanted` blocks of one chunk as a piece. This blocks the thread.
    pub fn cut(&self, id: &str, number: u64, wanted: Blocks) -> Result<Vec<u8>> {
        self.cut_from(id, "", number, wanted)
    }

    /// With the `suffix` [`PART`], it reads a file that is still being fetched.
    pub fn cut_from(&self, id: &str, suffix: &str, number: u64, wanted: Blocks) -> Result<Vec<u8>> {
        ensure!(id.parse::<blake3::Hash>().is_ok() && number < 1 << 32, "that names no chunk");
        let (file, mut table) = (File::open(self.path(id, suffix))?, [0; TABLE_BYTES]);
        File::open(self.path(id, &format!("{TABLES}{suffix}")))?
            .read_exact_at(&mut table, number * TABLE_BYTES as u64)?;
        Ok(chunk::cut(&file, number, &table, wanted)?)
    }

    /// Links the file `from` into the store, replacing any file of that name. It is copied only if
    /// it lies on another file system. This blocks the thread.
    pub fn put(&self, from: &Path, id: &str, suffix: &str) -> Result<()> {
        let put = || -> io::Result<()> {
            let link = tempfile::Builder::new().make_in(&self.0, |to| fs::hard_link(from, to));
            if let Ok(link) = link {
                // A rename between two links to one file does nothing, so the drop must follow.
                return fs::rename(link.path(), self.path(id, suffix));
            }
            let (original, copy) = (File::open(from)?, tempfile::NamedTempFile::new_in(&self.0)?);
            pmem_base::sparse::copy(&original, copy.as_file())?;
            copy.as_file().set_permissions(original.metadata()?.permissions())?;
            copy.as_file().sync_all()?;
            Ok(copy.persist(self.path(id, suffix)).map(drop)?)
        };
        put().with_context(|| format!("putting {} in {}", from.display(), self.0.display()))
    }

    /// Each entry's path, with the id that its name starts with. A temporary file has an empty one.
    pub fn list(&self) -> io::Result<Vec<(String, PathBuf)>> {
        let describe = |entry: io::Result<fs::DirEntry>| {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            Ok((name.split('.').next().unwrap_or_default().to_owned(), entry.path()))
        };
        fs::read_dir(&self.0)?.map(describe).collect()
    }

    /// Like [`Self::list`], for the entries that these files may have.
    pub fn entries_of(&self, ids: &[String]) -> Vec<(String, PathBuf)> {
        let suffixes = ["", TABLES, INDEX, PART, &format!("{TABLES}{PART}")];
        ids.iter().flat_map(|id| suffixes.map(|it| (id.clone(), self.path(id, it)))).collect()
    }

    /// Removes the `listed` entries that are not `kept`.
    pub fn trim(listed: Vec<(String, PathBuf)>, kept: &HashSet<String>) -> io::Result<()> {
        for (_, path) in listed.iter().filter(|(id, _)| !kept.contains(id)) {
            match fs::remove_file(path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                other => other?,
            }
        }
        Ok(())
    }
}
