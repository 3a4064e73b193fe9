//! `sandboxd prepare`: fills the cache, so that a daemon can then start with no network.

use anyhow::Result;
use browser_pool::Chromium;
use guest_image::{BASE, Buildah, DESKTOP, DOCKER, INTERPRETER, Kernel, MCP_GATEWAY, SshServer};
use sandboxd_runtime::{Bundle, Choice, Criu, Selection};
use serde_json::json;

use super::require_root;
use crate::config::HostOptions;
use crate::logging::LogFormat;

#[derive(Debug, clap::Args)]
pub struct Prepare {
    #[command(flatten)]
    options: HostOptions,
    /// Also build the files of code-interpreter-v1
    #[arg(long)]
    interpreter: bool,
    /// Also build the files of the template docker
    #[arg(long)]
    docker: bool,
    /// Also build the files of the template desktop
    #[arg(long)]
    desktop: bool,
    /// Also build the files of the template mcp-gateway
    #[arg(long)]
    mcp_gateway: bool,
    /// Also fetch Buildah, which builds Dockerfiles
    #[arg(long)]
    buildah: bool,
    /// Also fetch the SSH server
    #[arg(long)]
    ssh: bool,
    /// Also fetch Chromium
    #[arg(long)]
    browser: bool,
    /// Fetch Debian's newest Chromium, which a running daemon uses for its next browsers
    #[arg(long)]
    update_browser: bool,
}

impl Prepare {
    pub fn run(self) -> Result<()> {
        let config = self.options.load()?;
        require_root()?;
        LogFormat::Text.install();
        let (cache, debian) = (config.cache(), config.debian());
        let erofs_utils = guest_image::erofs_utils(&cache, &debian)?;
        let mut host = config.host();
        if config.runtime == Choice::CloudHypervisor {
            // The cache may be meant for another host.
            host.kvm = Ok(());
        }
        let selection = host.select(config.runtime)?;
        if let (Selection::Qemu { kvm: true, .. }, Choice::Auto) = (&selection, config.runtime) {
            tracing::warn!("preparing {selection}");
        }
        let bundle = selection.bundle(&cache, &debian)?;
        let source = &config.container.criu_source;
        let wants_criu = (bundle.is_none() || config.builds.in_containers) && !source.is_empty();
        let chromium = match self.update_browser {
            true => Some(Chromium::update(&cache, &debian)?),
            false => self.browser.then(|| Chromium::get(&cache, &debian)).transpose()?,
        };
        let paths = json!({
            "vmm_root": bundle.as_ref().map(|bundle| &bundle.root),
            "vmm_command": bundle.as_ref().map(Bundle::command_line),
            "kernel": bundle.is_some().then(|| Kernel::get(&cache, &debian)).transpose()?.map(|it| it.image()),
            "criu": wants_criu.then(|| Criu::get(&cache, source)).transpose()?.map(|it| it.tree),
            "erofs_utils": erofs_utils,
            "base": BASE.image(&cache, &debian)?,
            "interpreter": self.interpreter.then(|| INTERPRETER.image(&cache, &debian)).transpose()?,
            "docker": self.docker.then(|| DOCKER.image(&cache, &debian)).transpose()?,
            "desktop": self.desktop.then(|| DESKTOP.image(&cache, &debian)).transpose()?,
            "mcp_gateway": self.mcp_gateway.then(|| MCP_GATEWAY.image(&cache, &debian)).transpose()?,
            "buildah": self.buildah.then(|| Buildah::image(&cache, &config.builds.buildah_source)).transpose()?,
            "ssh": self.ssh.then(|| SshServer::archive(&cache, &debian)).transpose()?,
            "browser": chromium.map(|it| it.root),
        });
        println!("{paths:#}");
        Ok(())
    }
}
