//! Runs a stock template's recipe natively, in a copy of its parent's files.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use pmem_base::tool;

use super::Stock;
use crate::Debian;

/// Runs the recipe, and returns the folder that it has filled with the new layer's files. The
/// host's DNS settings and certificates go into the recipe's temporary root, not into that folder.
pub fn build(
    doing: &str,
    stock: &Stock,
    parent: &Path,
    debian: &Debian,
    scratch: &Path,
) -> Result<PathBuf> {
    let root = std::path::absolute(scratch)?.join("root");
    let mut extract = tool::command("fsck.erofs")?;
    extract.arg(format!("--extract={}", root.display())).arg(parent);
    tool::run(doing, extract)?;
    debian.unpack(doing, &stock.packages(), &root.join("packages"))?;
    for (name, text) in stock.files {
        let path = root.join("recipe").join(name);
        fs::create_dir_all(path.parent().expect("it was joined"))?;
        fs::write(path, text)?;
    }
    for setting in ["etc/resolv.conf", "etc/hosts", "etc/ssl/certs/ca-certificates.crt"] {
        fs::copy(Path::new("/").join(setting), root.join(setting))
            .with_context(|| format!("reading /{setting}"))?;
    }

    let mut setup = tool::command("unshare")?;
    setup.args(["--mount-proc", "--pid", "--kill-child", "--root"]).arg(&root);
    setup.args(["sh", "-c", "mount -t tmpfs none /dev && mkdir /dev/shm && mknod /dev/null c 1 3 && exec bash /recipe/setup.sh"]);
    setup
        .env("SOURCE_DATE_EPOCH", Debian::EPOCH.to_string())
        .env("PIP_CERT", "/etc/ssl/certs/ca-certificates.crt");
    setup.envs(debian.python_index.as_ref().map(|url| ("PIP_INDEX_URL", url)));
    tool::run(doing, setup)?;
    Ok(root.join("layer"))
}
