//! Fetches Debian's packages into a folder, with no change to the host.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use pmem_base::tool;

/// The public keys of Debian 13's archive, its security archive and its release, from Debian's
/// `debian-archive-keyring`. Ubuntu's build of that package is older than they are.
const KEYS: &[u8] = include_bytes!("../debian-keys.gpg");
const ARCHIVE: &str = "http://deb.debian.org/debian";
const SECURITY_ARCHIVE: &str = "http://security.debian.org/debian-security";

#[derive(Clone, Debug, Default)]
pub struct Debian {
    /// URLs or `sources.list` lines. With none, Debian's own servers are used, security included.
    pub mirrors: Vec<String>,
    /// Where pip looks for the packages of stock templates, if not at its default.
    pub python_index: Option<String>,
}

impl Debian {
    pub const SUITE: &str = "trixie";
    /// The suite's release day. No file in a stock template is dated later.
    pub const EPOCH: u64 = 1_754_697_600;

    /// Unpacks `packages` and what they depend on. None of their scripts runs.
    pub fn unpack(&self, doing: &str, packages: &[&str], tree: &Path) -> Result<()> {
        let mut command = bootstrap(packages)?;
        command.arg("--variant=extract");
        run(doing, command, Self::SUITE, tree, &self.sources())
    }

    /// The same, from another suite. `source` is a line of `sources.list`.
    pub fn unpack_from(source: &str, doing: &str, packages: &[&str], tree: &Path) -> Result<()> {
        let mut command = bootstrap(packages)?;
        command.arg("--variant=extract");
        run(doing, command, "", tree, &[source.into()])
    }

    /// Installs a minimal system with `packages`, and runs the shell script `setup` inside it.
    /// For pip, the script finds the host's CAs in `/host-certificates` and the host's
    /// `/etc/hosts`, and must remove both.
    pub fn install(&self, doing: &str, packages: &[&str], setup: &str, tree: &Path) -> Result<()> {
        let mut command = bootstrap(packages)?;
        command
            .arg("--customize-hook=upload /etc/ssl/certs/ca-certificates.crt /host-certificates")
            .arg("--customize-hook=upload /etc/hosts /etc/hosts")
            .args(["--variant=minbase", r#"--customize-hook=chroot "$1" sh -c "$SETUP""#])
            // A tree that is cut short is thrown away, so dpkg need not sync each file.
            .args(["--dpkgopt=force-unsafe-io"])
            .env("SETUP", setup)
            .envs(self.python_index.as_ref().map(|url| ("PIP_INDEX_URL", url)));
        run(doing, command, Self::SUITE, tree, &self.sources())
    }

    /// Whole lines of `sources.list`. For anything less, mmdebstrap insists on the host's keyring.
    fn sources(&self) -> Vec<String> {
        let line = |url: &str, suffix: &str| format!("deb {url} {}{suffix} main", Self::SUITE);
        if self.mirrors.is_empty() {
            return vec![
                line(ARCHIVE, ""),
                line(ARCHIVE, "-updates"),
                line(SECURITY_ARCHIVE, "-security"),
            ];
        }
        let is_url = |text: &str| text.contains("://") && !text.contains(char::is_whitespace);
        self.mirrors.iter().map(|it| if is_url(it) { line(it, "") } else { it.clone() }).collect()
    }
}

fn run(
    doing: &str,
    mut command: Command,
    suite: &str,
    tree: &Path,
    sources: &[String],
) -> Result<()> {
    tracing::info!("{doing}, from Debian's packages (once; it is cached)");
    let tree = std::path::absolute(tree)?;
    // Beside the tree, since apt reads both as the same user.
    let mut keys =
        tempfile::Builder::new().suffix(".gpg").tempfile_in(tree.parent().unwrap_or(&tree))?;
    keys.write_all(KEYS)?;
    keys.as_file().set_permissions(PermissionsExt::from_mode(0o644))?;
    command.arg("--keyring").arg(keys.path()).arg(suite).arg(&tree).args(sources);
    tool::run(doing, command).map(drop)
}

fn bootstrap(packages: &[&str]) -> Result<Command> {
    // In namespaces of its own, an interrupted bootstrap leaves neither mounts nor processes.
    let mut command = tool::command("unshare")?;
    command
        .args(["--mount-proc", "--pid", "--kill-child"])
        .arg(tool::find("mmdebstrap")?)
        .args(["--mode=root", "--format=directory", "--architectures=amd64", "--verbose"])
        .arg(format!("--include={}", packages.join(",")))
        .env("SOURCE_DATE_EPOCH", Debian::EPOCH.to_string());
    Ok(command)
}
