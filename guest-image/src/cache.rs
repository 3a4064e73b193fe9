//! Keeps what is slow to build, under a name that is a digest of its inputs. Any number of daemons
//! may share one cache, and it can be deleted whenever none is running.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

#[derive(Clone, Debug)]
pub struct Cache(PathBuf);

impl Cache {
    pub fn new(folder: PathBuf) -> Self {
        Self(folder)
    }

    /// Where the entry with this key is, or will be.
    pub fn path(&self, key: &str) -> PathBuf {
        self.0.join(key)
    }

    /// The entry's folder. If it is missing, `build(entry, scratch)` fills it first.
    pub fn entry(
        &self,
        key: &str,
        build: impl FnOnce(&Path, &Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let entry = self.path(key);
        if entry.exists() {
            return Ok(entry);
        }
        let _lock =
            self.lock(key).with_context(|| format!("writing to the cache {}", self.0.display()))?;
        if entry.exists() {
            return Ok(entry);
        }

        let work = self.path(&format!("{key}.partial"));
        if work.exists() {
            fs::remove_dir_all(&work)?;
        }
        let (staged, scratch) = (work.join("entry"), work.join("scratch"));
        // A Debian tree has setuid programs and world-writable folders: keep other users out.
        DirBuilder::new().mode(0o700).create(&work)?;
        fs::create_dir(&staged)?;
        fs::create_dir(&scratch)?;
        let built = build(&staged, &scratch).and_then(|()| {
            sync_tree(&staged)?;
            Ok(fs::rename(&staged, &entry)?)
        });
        fs::remove_dir_all(&work).with_context(|| format!("removing {}", work.display()))?;
        built.map(|()| entry)
    }

    /// The keys of the finished entries that start with `prefix`, in order.
    pub fn keys(&self, prefix: &str) -> io::Result<Vec<String>> {
        let names = match fs::read_dir(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            listed => listed?.filter_map(|entry| entry.ok()?.file_name().into_string().ok()),
        };
        let is_entry = |name: &str| !name.ends_with(".lock") && !name.ends_with(".partial");
        let mut keys: Vec<_> = names.filter(|it| it.starts_with(prefix) && is_entry(it)).collect();
        keys.sort();
        Ok(keys)
    }

    /// Does nothing if there is no such entry. Nobody ever finds half of one.
    pub fn remove(&self, key: &str) -> Result<()> {
        let (entry, doomed) = (self.path(key), self.path(&format!("{key}.partial")));
        let remove = || {
            let _lock = self.lock(key)?;
            if entry.exists() {
                fs::rename(&entry, &doomed)?;
                fs::remove_dir_all(&doomed)?;
            }
            fs::remove_file(self.path(&format!("{key}.lock")))
        };
        remove().with_context(|| format!("removing {}", entry.display()))
    }

    fn lock(&self, key: &str) -> io::Result<File> {
        fs::create_dir_all(&self.0)?;
        let lock = File::create(self.path(&format!("{key}.lock")))?;
        if lock.try_lock().is_err() {
            tracing::info!("waiting for another process that is building {key}");
            lock.lock()?;
        }
        Ok(lock)
    }
}

/// A short digest that tells `["ab", "c"]` from `["a", "bc"]`.
pub fn digest(inputs: &[&[u8]]) -> String {
    let mut hasher = blake3::Hasher::new();
    for input in inputs {
        hasher.update(&input.len().to_le_bytes()).update(input);
    }
    hasher.finalize().to_hex()[..16].to_owned()
}

/// Gives `to` the content of the immutable file `from`. A link also shares its pages in memory.
pub fn link_or_copy(from: &Path, to: &Path) -> Result<()> {
    fs::hard_link(from, to)
        .or_else(|_| fs::copy(from, to).map(drop))
        .with_context(|| format!("copying {} to {}", from.display(), to.display()))
}

fn sync_tree(path: &Path) -> io::Result<()> {
    let kind = fs::symlink_metadata(path)?.file_type();
    if kind.is_dir() {
        for child in fs::read_dir(path)? {
            sync_tree(&child?.path())?;
        }
    }
    if kind.is_symlink() { Ok(()) } else { File::open(path)?.sync_all() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_build_leaves_no_entry_and_a_good_one_is_not_repeated() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::new(folder.path().join("cache"));
        let failed = cache.entry("key", |entry, _| {
            fs::write(entry.join("half"), "")?;
            anyhow::bail!("no network")
        });
        assert_eq!(failed.unwrap_err().to_string(), "no network");

        let entry = cache.entry("key", |entry, _| Ok(fs::write(entry.join("whole"), "")?)).unwrap();
        assert!(entry.join("whole").exists() && !entry.join("half").exists());
        assert_eq!(cache.entry("key", |_, _| panic!("built twice")).unwrap(), entry);
    }
}
