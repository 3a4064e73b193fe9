//! The `[volumes]` part of the config file. `packaging/config.toml` explains each key.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::Deserialize;

pub const NAME_RULE: &str = "1 to 128 letters, digits, - and _";

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub folder: Option<PathBuf>,
    pub per_team: u32,
    pub host_folders: BTreeMap<String, HostFolder>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HostFolder {
    pub path: PathBuf,
    /// The names of those that may mount it.
    pub teams: Vec<String>,
    #[serde(default)]
    pub writable: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self { folder: None, per_team: 1000, host_folders: BTreeMap::new() }
    }
}

impl Settings {
    pub fn check(&self) -> Result<()> {
        let is_absolute = self.folder.as_ref().is_none_or(|it| it.is_absolute());
        ensure!(is_absolute, "volumes.folder must be an absolute path");
        for (name, folder) in &self.host_folders {
            let key = format!("volumes.host_folders.{name}");
            ensure!(is_valid_name(name), "the name of {key} must have {NAME_RULE}");
            ensure!(folder.path.is_absolute(), "{key}.path must be an absolute path");
        }
        Ok(())
    }
}

pub fn is_valid_name(name: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    (1..=128).contains(&name.len()) && name.bytes().all(is_allowed)
}
