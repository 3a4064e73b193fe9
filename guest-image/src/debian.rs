//! Fetches Debian's packages into a folder, with no change to the host.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use pmem_base::tool;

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
        self.run(doing, command, tree)
    }

    /// The same, from another suite. `source` is a line of `sources.list`.
    pub fn unpack_from(source: &str, doing: &str, packages: &[&str], tree: &Path) -> Result<()> {
        tracing::info!("{doing}, from Debian's packages (once; it is cached)");
        let mut command = bootstrap(packages)?;
        command.args(["--variant=extract", ""]).arg(std::path::absolute(tree)?).arg(source);
        tool::run(doing, command).map(drop)
    }

    /// Installs a minimal system with `packages`, and runs the shell script `setup` inside it.
    pub fn install(&self, doing: &str, packages: &[&str], setup: &str, tree: &Path) -> Result<()> {
        let mut command = bootstrap(packages)?;
        command
            .args(["--variant=minbase", r#"--customize-hook=chroot "$1" sh -c "$SETUP""#])
            // A tree that is cut short is thrown away, so dpkg need not sync each file.
            .args(["--dpkgopt=force-unsafe-io"])
            .env("SETUP", setup);
        self.run(doing, command, tree)
    }

    fn run(&self, doing: &str, mut command: Command, tree: &Path) -> Result<()> {
        tracing::info!("{doing}, from Debian's packages (once; it is cached)");
        command.arg(Self::SUITE).arg(std::path::absolute(tree)?).args(&self.mirrors);
        tool::run(doing, command).map(drop)
    }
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
