//! `sandboxd prepare`: fills the cache, so that a daemon can then start with no network.

use anyhow::Result;
use guest_image::{BASE, INTERPRETER, Kernel};
use sandboxd_runtime::Host;
use serde_json::json;

use super::{LogFormat, require_root};
use crate::config::HostOptions;

#[derive(Debug, clap::Args)]
pub struct Prepare {
    #[command(flatten)]
    options: HostOptions,
    /// Also build the files of code-interpreter-v1
    #[arg(long)]
    interpreter: bool,
    /// Also fetch Chromium
    #[arg(long)]
    browser: bool,
}

impl Prepare {
    pub fn run(self) -> Result<()> {
        let config = self.options.load()?;
        require_root()?;
        LogFormat::Text.install();
        let (cache, debian) = (config.cache(), config.debian());
        let bundle = Host::probe().select(config.runtime)?.bundle(&cache, &debian)?;
        let paths = json!({
            "vmm_root": bundle.root,
            "vmm_command": bundle.command_line(),
            "kernel": Kernel::get(&cache, &debian)?.image(),
            "base": BASE.image(&cache, &debian)?,
            "interpreter": self.interpreter.then(|| INTERPRETER.image(&cache, &debian)).transpose()?,
            "browser": self.browser.then(|| browser_pool::install(&cache, &debian)).transpose()?,
        });
        println!("{paths:#}");
        Ok(())
    }
}
