//! Stands in for an erofs-utils that is older than 1.5, as Ubuntu 22.04's is. That one can't unpack
//! an image, and gives each file its ctime for an mtime.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Result;
use pmem_base::tool;

use crate::{Cache, Debian};

/// It runs Debian's program of its own name, with Debian's libraries.
const WRAPPER: &str = r#"#!/bin/sh
libraries=${0%/*}/usr/lib/x86_64-linux-gnu
exec "$libraries/ld-linux-x86-64.so.2" --inhibit-cache --library-path "$libraries" \
    "${0%/*}/usr/bin/${0##*/}" "$@"
"#;

/// Has [`tool`] use Debian's from now on, unless the host's will do. It may download, and blocks.
pub fn replace_old_erofs_utils(cache: &Cache, debian: &Debian) -> Result<()> {
    let help = tool::command("fsck.erofs").and_then(|mut fsck| Ok(fsck.arg("--help").output()?));
    if help.is_ok_and(|it| {
        String::from_utf8_lossy(&[it.stdout, it.stderr].concat()).contains("--extract[=")
    }) {
        return Ok(());
    }
    let fetch = |entry: &Path, scratch: &Path| {
        debian.unpack("fetching erofs-utils", &["erofs-utils"], scratch)?;
        fs::rename(scratch.join("usr"), entry.join("usr"))?;
        for name in ["fsck.erofs", "mkfs.erofs"] {
            fs::write(entry.join(name), WRAPPER)?;
            fs::set_permissions(entry.join(name), PermissionsExt::from_mode(0o555))?;
        }
        Ok(())
    };
    tool::prefer(cache.entry(&format!("erofs-utils-{}", Debian::SUITE), fetch)?);
    Ok(())
}
