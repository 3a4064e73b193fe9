//! The root of the guest in which Dockerfiles are built: Debian's Buildah and what it runs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use pmem_base::tool;

use crate::{Cache, Debian, digest};

/// git is for ADD of a repository, and jq gives steps the operator's variables.
const PACKAGES: [&str; 9] =
    ["base-files", "bash", "buildah", "ca-certificates", "coreutils", "crun", "git", "jq", "mount"];
/// Earlier ones take the lines of `<< 'EOF'` for instructions, or refuse `COPY --link`.
const OLDEST: [u32; 2] = [1, 43];
const UNUSED: [&str; 3] = ["usr/share/info", "usr/share/locale", "usr/share/man"];
const IMAGE: &str = "root.erofs";

#[derive(Debug)]
pub struct Buildah;

impl Buildah {
    /// The name of its entry in the cache.
    pub fn cache_key() -> String {
        format!("buildah-{}", digest(&[format!("{PACKAGES:?} {OLDEST:?}").as_bytes()]))
    }

    /// Returns the erofs image, which is built first if the cache lacks it. `source` is a line of
    /// `sources.list`.
    pub fn image(cache: &Cache, source: &str) -> Result<PathBuf> {
        let build = |entry: &Path, tree: &Path| {
            Debian::unpack_from(source, "fetching Buildah", &PACKAGES, tree)?;
            check_version(tree)?;
            complete(tree).context("preparing Buildah's files")?;
            pmem_base::build_base(tree, &entry.join(IMAGE), Debian::EPOCH, 0)
        };
        Ok(cache.entry(&Self::cache_key(), build)?.join(IMAGE))
    }
}

fn check_version(tree: &Path) -> Result<()> {
    let libraries = std::path::absolute(tree)?.join("usr/lib/x86_64-linux-gnu");
    let mut ask = Command::new(libraries.join("ld-linux-x86-64.so.2"));
    ask.arg("--library-path").arg(&libraries).arg(tree.join("usr/bin/buildah")).arg("--version");
    let said = tool::run("asking for Buildah's version", ask)?.pop().unwrap_or_default();
    let version = said.split(' ').nth(2).unwrap_or_default();
    ensure!(
        version.split('.').map_while(|number| number.parse::<u32>().ok()).ge(OLDEST),
        "builds.buildah_source has Buildah {version}, and {}.{} is needed",
        OLDEST[0],
        OLDEST[1]
    );
    Ok(())
}

/// Does what the packages' own scripts would.
fn complete(tree: &Path) -> Result<()> {
    let mut bundle = Vec::new();
    for certificate in fs::read_dir(tree.join("usr/share/ca-certificates/mozilla"))? {
        bundle.extend(fs::read(certificate?.path())?);
    }
    fs::write(tree.join("etc/ssl/certs/ca-certificates.crt"), bundle)?;
    fs::write(tree.join("etc/passwd"), "root:x:0:0::/root:/bin/bash\n")?;
    fs::write(tree.join("etc/group"), "root:x:0:\n")?;
    fs::write(tree.join("etc/hosts"), "127.0.0.1 localhost\n::1 localhost\n")?;
    // Buildah looks for this program, though steps that share the guest's network never run it.
    fs::create_dir_all(tree.join("usr/libexec/podman"))?;
    std::os::unix::fs::symlink("/usr/bin/false", tree.join("usr/libexec/podman/netavark"))?;
    for folder in UNUSED.map(|it| tree.join(it)).into_iter().filter(|it| it.exists()) {
        fs::remove_dir_all(folder)?;
    }
    Ok(())
}
