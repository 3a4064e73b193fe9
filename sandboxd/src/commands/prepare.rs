//! `sandboxd prepare`: fills the cache, so that a daemon can then start with no network.

use anyhow::Result;
use guest_image::{BASE, Kernel};
use sandboxd_runtime::Host;
use serde_json::json;

use super::{LogFormat, require_root};
use crate::config::HostOptions;

pub fn run(options: &HostOptions) -> Result<()> {
    let config = options.load()?;
    require_root()?;
    LogFormat::Text.install();
    let (cache, debian) = (config.cache(), config.debian());
    let bundle = Host::probe().select(config.runtime)?.bundle(&cache, &debian)?;
    let paths = json!({
        "vmm_root": bundle.root,
        "vmm_command": bundle.command_line(),
        "kernel": Kernel::get(&cache, &debian)?.image(),
        "base": BASE.image(&cache, &debian)?,
    });
    println!("{paths:#}");
    Ok(())
}
