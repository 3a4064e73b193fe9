//! The templates that come with sandboxd. Their recipes are in `templates/`.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::{Cache, Debian, digest};

const IMAGE: &str = "root.erofs";

#[derive(Debug)]
pub struct Stock {
    pub name: &'static str,
    pub user: &'static str,
    pub env: &'static [(&'static str, &'static str)],
    /// Runs once before the snapshot, so that the kernel's caches of these programs are shared.
    pub warm_up: &'static str,
    packages: &'static str,
    setup: &'static str,
}

pub const BASE: Stock = Stock {
    name: "base",
    user: "user",
    env: &[("LANG", "C.UTF-8")],
    warm_up: "ls / | cat; python3 -c 'import json, os, re, subprocess'; /bin/true",
    packages: include_str!("../templates/base/packages"),
    setup: include_str!("../templates/base/setup.sh"),
};

impl Stock {
    pub fn cache_key(&self) -> String {
        let inputs = [Debian::SUITE, self.packages, self.setup];
        format!("{}-{}", self.name, digest(&inputs.map(str::as_bytes)))
    }

    /// The template's root file system, as a base.
    pub fn image(&self, cache: &Cache, debian: &Debian) -> Result<PathBuf> {
        let build = |entry: &Path, scratch: &Path| {
            let packages: Vec<_> = self.packages.split_whitespace().collect();
            let doing = format!("building the {} template's files", self.name);
            debian.install(&doing, &packages, self.setup, scratch)?;
            pmem_base::build_base(scratch, &entry.join(IMAGE), Debian::EPOCH)
        };
        Ok(cache.entry(&self.cache_key(), build)?.join(IMAGE))
    }
}
