//! A browser's root: Debian's `chromium-headless-shell` with its libraries and fonts, and no other
//! program.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Result;
use guest_image::{Cache, Debian, digest};
use pmem_base::tool;

pub(crate) const PROGRAM: &str = "/usr/lib/chromium/chromium-headless-shell";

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

/// Returns the browser's root folder in the cache. The first call blocks while the packages are
/// downloaded.
pub fn install(cache: &Cache, debian: &Debian) -> Result<PathBuf> {
    let inputs: Vec<_> =
        [&[Debian::SUITE], PACKAGES, UNWANTED].concat().into_iter().map(str::as_bytes).collect();
    cache.entry(&format!("chromium-{}", digest(&inputs)), |root, _| fill(root, debian))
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
