//! Debian's erofs-utils, which convert tars to layers. They also stand in for a host's that are
//! older than 1.5, as Ubuntu 22.04's are. Those can't unpack an image, and give each file its ctime
//! for an mtime.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use pmem_base::tool;

use crate::{Cache, Debian};

/// It runs Debian's program of its own name, with Debian's libraries.
const WRAPPER: &str = r#"#!/bin/sh
libraries=${0%/*}/usr/lib/x86_64-linux-gnu
exec "$libraries/ld-linux-x86-64.so.2" --inhibit-cache --library-path "$libraries" \
    "${0%/*}/usr/bin/${0##*/}" "$@"
"#;

/// Returns a tree that can be their root, with the mount points `/image` and `/tmp`. From now on
/// [`tool`] uses them too, unless the host's will do. It may download, and blocks.
pub fn erofs_utils(cache: &Cache, debian: &Debian) -> Result<PathBuf> {
    let fetch = |entry: &Path, scratch: &Path| {
        debian.unpack("fetching erofs-utils", &["erofs-utils"], scratch)?;
        fs::rename(scratch.join("usr"), entry.join("usr"))?;
        for name in ["fsck.erofs", "mkfs.erofs"] {
            fs::write(entry.join(name), WRAPPER)?;
            fs::set_permissions(entry.join(name), PermissionsExt::from_mode(0o555))?;
        }
        fs::write(entry.join("image"), "")?;
        fs::create_dir(entry.join("tmp"))?;
        Ok(fs::set_permissions(entry, PermissionsExt::from_mode(0o755))?)
    };
    let tree = cache.entry(&format!("erofs-utils-{}-2", Debian::SUITE), fetch)?;
    let help = tool::command("fsck.erofs").and_then(|mut fsck| Ok(fsck.arg("--help").output()?));
    if !help.is_ok_and(|it| {
        String::from_utf8_lossy(&[it.stdout, it.stderr].concat()).contains("--extract[=")
    }) {
        tool::prefer(tree.clone());
    }
    Ok(tree)
}
