//! `sandboxd env`.

use std::io::Write;

use anyhow::Result;

use crate::config::Options;
use crate::data_dir::DataDir;

pub fn run(options: &Options) -> Result<()> {
    let data = DataDir::existing(&options.load()?.data_dir)?;
    let (endpoint, key) = (data.endpoint()?, data.first_key()?);
    // All of them, because E2B's clients send to E2B's cloud whatever has no URL of its own.
    for (name, value) in [
        ("E2B_API_URL", &endpoint.url),
        ("E2B_SANDBOX_URL", &endpoint.url),
        ("E2B_VOLUME_API_URL", &endpoint.url),
        ("E2B_DOMAIN", &endpoint.domain),
        ("E2B_API_KEY", &key),
        ("SANDBOXD_URL", &endpoint.url),
        ("SANDBOXD_API_KEY", &key),
    ] {
        writeln!(std::io::stdout(), "export {name}={}", shlex::try_quote(value)?)?;
    }
    Ok(())
}
