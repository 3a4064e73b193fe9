//! Gets a QEMU for the jails: the host's, or else Debian's, which needs no change to the host.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use guest_image::{Cache, Debian, digest};
use pmem_base::tool;

use super::PROGRAM;
use crate::Bundle;

const FIRMWARE: &[&str] = &["bios-256k.bin", "kvmvapic.bin", "linuxboot_dma.bin", "pvh.bin"];

pub(crate) fn bundle_installed(cache: &Cache, program: &Path) -> Result<Bundle> {
    let mut ask = Command::new(program);
    ask.args(["-L", "help"]);
    let folders: Vec<_> =
        tool::run("asking QEMU for its firmware", ask)?.into_iter().map(PathBuf::from).collect();
    Bundle::of_host_program(cache, PROGRAM, program, &find_firmware(&folders)?)
}

fn cache_key() -> String {
    format!("qemu-{}", digest(&[Debian::SUITE.as_bytes(), FIRMWARE.concat().as_bytes()]))
}

pub(crate) fn has_debians(cache: &Cache) -> bool {
    cache.path(&cache_key()).exists()
}

pub(crate) fn bundle_debians(cache: &Cache, debian: &Debian) -> Result<Bundle> {
    let root = cache.entry(&cache_key(), |root, tree| {
        debian.unpack("fetching QEMU", &["qemu-system-x86"], tree)?;
        let firmware = find_firmware(
            &["usr/share/qemu", "usr/share/seabios"].map(|folder| tree.join(folder)),
        )?;
        Bundle::at(root.into(), PROGRAM).fill_from_tree(
            tree,
            &tree.join("usr/bin").join(PROGRAM),
            &firmware,
        )
    })?;
    Ok(Bundle::at(root, PROGRAM))
}

fn find_firmware(folders: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let find = |name| {
        let found = folders.iter().map(|folder| folder.join(name)).find(|path| path.exists());
        found.with_context(|| format!("QEMU's firmware {name} is in none of {folders:?}"))
    };
    FIRMWARE.iter().map(find).collect()
}
