//! A browser's root: Debian's `chromium-headless-shell` with its libraries and fonts, and no other
//! program.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use guest_image::{Cache, Debian, digest};
use pmem_base::tool;

pub(crate) const PROGRAM: &str = "/usr/lib/chromium/chromium-headless-shell";
pub(crate) const ROOT_IN_VM: &str = "/browser";
pub(crate) const LAYER: &str = "root.erofs";

const PACKAGES: &[&str] = &[
    "chromium-headless-shell",
    "fontconfig",
    "fonts-dejavu-core",
    "fonts-liberation",
    "fonts-noto-color-emoji",
    "fonts-wqy-zenhei",
];
const UNWANTED: &[&str] =
    &["dev", "usr/bin", "usr/sbin", "usr/share/doc", "usr/share/locale", "usr/share/man"];
/// These come from the host that unpacked the packages.
const HOSTS_FILES: &[&str] = &["etc/hostname", "etc/resolv.conf"];

/// One version's files in the cache. No update removes them until this is dropped.
#[derive(Debug)]
pub struct Chromium {
    pub root: PathBuf,
    /// When Debian built it.
    pub built: SystemTime,
    lock: File,
}

impl Chromium {
    /// The newest in the cache. The first call blocks while the packages are downloaded.
    pub fn get(cache: &Cache, debian: &Debian) -> Result<Self> {
        match Self::cached(cache)? {
            Some(newest) => Ok(newest),
            None => Self::fetch(cache, debian, &first_key()),
        }
    }

    pub fn cached(cache: &Cache) -> Result<Option<Self>> {
        keys(cache)?.pop().map(|key| Self::open(cache.path(&key))).transpose()
    }

    /// Fetches the packages anew, and removes the earlier versions that no browser uses.
    pub fn update(cache: &Cache, debian: &Debian) -> Result<Self> {
        let now = SystemTime::UNIX_EPOCH.elapsed()?.as_secs();
        let newest = Self::fetch(cache, debian, &format!("{}-{now:012}", first_key()))?;
        for key in keys(cache)? {
            let unused = File::open(cache.path(&key))?;
            if unused.try_lock().is_ok() {
                cache.remove(&layer_key(&key))?;
                cache.remove(&key)?;
            }
        }
        Ok(newest)
    }

    fn fetch(cache: &Cache, debian: &Debian, key: &str) -> Result<Self> {
        Self::open(cache.entry(key, |root, _| fill(root, debian))?)
    }

    fn open(root: PathBuf) -> Result<Self> {
        let open = || {
            let lock = File::open(&root)?;
            lock.lock_shared()?;
            io::Result::Ok((lock, fs::metadata(root.join(&PROGRAM[1..]))?.modified()?))
        };
        let (lock, built) = open().with_context(|| format!("opening {}", root.display()))?;
        Ok(Self { root, built, lock })
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { root: self.root.clone(), built: self.built, lock: self.lock.try_clone()? })
    }

    pub(crate) fn key(&self) -> String {
        self.root.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// An erofs image that has these files below [`ROOT_IN_VM`]. The first call packs it.
    pub fn layer(&self, cache: &Cache) -> Result<PathBuf> {
        let pack = |entry: &Path, scratch: &Path| {
            let mut link = tool::command("cp")?;
            link.arg("-al").arg(&self.root).arg(scratch.join(&ROOT_IN_VM[1..]));
            tool::run("linking Chromium's files", link)?;
            pmem_base::build_base(scratch, &entry.join(LAYER), Debian::EPOCH, 1)
        };
        Ok(cache.entry(&layer_key(&self.key()), pack)?.join(LAYER))
    }
}

/// An update adds its time to this.
fn first_key() -> String {
    let inputs: Vec<_> =
        [&[Debian::SUITE], PACKAGES, UNWANTED].concat().into_iter().map(str::as_bytes).collect();
    format!("chromium-{}", digest(&inputs))
}

fn layer_key(key: &str) -> String {
    format!("layer-of-{key}")
}

/// Oldest first.
fn keys(cache: &Cache) -> Result<Vec<String>> {
    cache.keys(&first_key()).context("listing the cache")
}

fn fill(root: &Path, debian: &Debian) -> Result<()> {
    debian.unpack("fetching Chromium", PACKAGES, root)?;
    for name in ["lib", "lib64"].into_iter().filter(|name| !root.join(name).exists()) {
        symlink(Path::new("usr").join(name), root.join(name))?;
    }
    // Without a font index, each browser would read every font as it starts.
    let mut index = tool::command("unshare")?;
    index.arg("--root").arg(root).arg("/usr/bin/fc-cache");
    tool::run("indexing Chromium's fonts", index)?;

    let present = |names: &'static [&str]| {
        names.iter().map(|name| root.join(name)).filter(|path| path.exists())
    };
    present(UNWANTED).try_for_each(fs::remove_dir_all)?;
    present(HOSTS_FILES).try_for_each(fs::remove_file)?;
    fs::remove_dir_all(root.join("etc/apt"))?;
    for name in sandboxd_jail::browser::MOUNT_POINTS {
        fs::create_dir_all(root.join(name.trim_start_matches('/')))?;
    }
    Ok(())
}
