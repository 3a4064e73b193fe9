//! Downloads Debian's CRIU without installing it on the host, and checks that it works here.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use guest_image::{Cache, Debian};

use crate::version::version_of;

/// The hidden subcommand that must call [`sandboxd_container::run_probe`].
pub const PROBE_COMMAND: &str = "probe-criu";
/// The oldest usable version. Earlier ones fail on recent kernels.
const OLDEST: [u32; 2] = [4, 2];
const KEY: &str = "criu-4.2";

#[derive(Debug)]
pub struct Criu {
    pub tree: PathBuf,
    pub version: String,
    pub(super) kdat: Vec<u8>,
}

impl Criu {
    /// Returns a working CRIU. Blocks while it is probed and, the first time, downloaded.
    pub fn get(cache: &Cache, source: &str) -> Result<Self> {
        ensure!(!source.is_empty(), "container.criu_source is empty");
        let tree = cache.entry(KEY, |entry, tree| {
            // CRIU saves a tmpfs with the other programs in this list, and asks for gzip. Our gzip
            // only copies its input, so that packs can deduplicate the pages and compress them once
            // they are cold.
            Debian::unpack_from(
                source,
                "fetching CRIU",
                &["coreutils", "criu", "dash", "tar"],
                tree,
            )?;
            let mut gzip = File::options()
                .write(true)
                .create_new(true)
                .mode(0o755)
                .open(tree.join("usr/bin/gzip"))?;
            gzip.write_all(b"#!/bin/sh\nexec cat\n")?;
            let version = version_in(tree)?;
            let numbers = version.split('.').map_while(|number| number.parse::<u32>().ok());
            ensure!(
                numbers.ge(OLDEST),
                "container.criu_source has CRIU {version}, and 4.2 is needed"
            );
            Ok(fs::rename(tree.join("usr"), entry.join("usr"))?)
        })?;
        Ok(Self { version: version_in(&tree)?, kdat: probe(&tree)?, tree })
    }

    /// Like [`Self::get`], but returns `None` if CRIU would have to be downloaded.
    pub fn cached(cache: &Cache, source: &str) -> Option<Result<Self>> {
        (source.is_empty() || cache.path(KEY).exists()).then(|| Self::get(cache, source))
    }
}

fn version_in(tree: &Path) -> Result<String> {
    let libraries = tree.join("usr/lib/x86_64-linux-gnu");
    let loader = libraries.join("ld-linux-x86-64.so.2");
    version_of(&[loader, "--library-path".into(), libraries, tree.join("usr/sbin/criu")])
}

/// Probes CRIU in a helper process, which has its own network namespace because CRIU runs tests on
/// loopback. Returns CRIU's cache of the kernel's features.
fn probe(tree: &Path) -> Result<Vec<u8>> {
    let mut command = Command::new("/proc/self/exe");
    let output = command.arg0("sandboxd").arg(PROBE_COMMAND).arg(tree).output();
    let output = output.context("trying CRIU")?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}", stderr.trim().trim_start_matches("sandboxd: "));
    Ok(output.stdout)
}
