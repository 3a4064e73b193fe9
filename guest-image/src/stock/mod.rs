//! The templates that come with sandboxd. Their recipes are in `templates/`.

mod layer;

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::{Cache, Debian, digest};

const IMAGE: &str = "root.erofs";

#[derive(Debug)]
pub struct Stock {
    pub name: &'static str,
    pub description: &'static str,
    /// The template that this one is built on.
    pub parent: Option<&'static Stock>,
    /// Otherwise a team may give this name to a template or a snapshot of its own, which then takes
    /// precedence. A new stock template can't reserve its name, since teams may be using that.
    pub is_name_reserved: bool,
    pub needs_vm: bool,
    pub least_memory_mib: u32,
    pub user: &'static str,
    pub env: &'static [(&'static str, &'static str)],
    /// `start`, `ready` and `warm_up` become the commands of the recipe in the template's manifest.
    pub start: Option<&'static str>,
    pub ready: &'static str,
    pub warm_up: Option<&'static str>,
    pub(crate) packages: &'static str,
    /// The name and the text of each of the recipe's files, which include `setup.sh`.
    pub(crate) files: &'static [(&'static str, &'static str)],
}

/// After a semicolon come the files that it takes from other recipes, each with its name here.
macro_rules! recipe_files {
    ($template:literal: $($name:literal),+ $(; $($alias:literal = $path:literal),+)?) => {
        &[
            $(($name, include_str!(concat!("../../templates/", $template, "/", $name))),)+
            $($(($alias, include_str!(concat!("../../templates/", $path))),)+)?
        ]
    };
}

pub const STOCK: [&Stock; 5] = [&BASE, &INTERPRETER, &DOCKER, &DESKTOP, &MCP_GATEWAY];

pub const BASE: Stock = Stock {
    name: "base",
    description: "Debian with Python, Node, git and compilers",
    parent: None,
    is_name_reserved: true,
    needs_vm: false,
    least_memory_mib: 0,
    user: "user",
    env: &[("LANG", "C.UTF-8")],
    start: None,
    // Running these before the template is saved fills the kernel's caches, which clones share.
    ready: "ls / | cat; python3 -c 'import json, os, re, subprocess'; /bin/true",
    warm_up: None,
    packages: include_str!("../../templates/base/packages"),
    files: recipe_files!("base": "setup.sh"),
};

pub const INTERPRETER: Stock = Stock {
    name: "code-interpreter-v1",
    description: "base, with warm Jupyter kernels on port 49999",
    parent: Some(&BASE),
    least_memory_mib: 1024,
    start: Some("/opt/sandboxd/start-interpreter"),
    ready: "curl -fsS -X POST localhost:49999/rehearse",
    // Bash alone sends the request, which spares each standby the pages of another program.
    warm_up: Some(
        r"exec 3<>/dev/tcp/127.0.0.1/49999 && printf 'POST /rehearse HTTP/1.0\r\n\r\n' >&3 && cat <&3",
    ),
    packages: include_str!("../../templates/code-interpreter-v1/packages"),
    files: recipe_files!("code-interpreter-v1": "requirements.txt",
        "setup.sh",
        "start.sh",
        "interpreter/Evaluate.java",
        "interpreter/__init__.py",
        "interpreter/__main__.py",
        "interpreter/bash_kernel.py",
        "interpreter/context.py",
        "interpreter/evaluate.js",
        "interpreter/java_kernel.py",
        "interpreter/kernel.py",
        "interpreter/languages.py",
        "interpreter/launch.py",
        "interpreter/node_kernel.py",
        "interpreter/outputs.py",
        "interpreter/packing.py",
        "interpreter/preload.py",
        "interpreter/python_kernel.py",
        "interpreter/relay.py",
        "interpreter/rewrite.js",
        "interpreter/server.py",
        "interpreter/shell_state.sh"),
    ..BASE
};

pub const DOCKER: Stock = Stock {
    name: "docker",
    description: "base, with Docker's engine running, and Compose",
    parent: Some(&BASE),
    is_name_reserved: false,
    needs_vm: true,
    least_memory_mib: 1024,
    start: Some("start-docker"),
    ready: "docker info",
    packages: include_str!("../../templates/docker/packages"),
    files: recipe_files!("docker": "setup.sh", "start.sh"),
    ..BASE
};

pub const DESKTOP: Stock = Stock {
    name: "desktop",
    description: "base, with an Xfce desktop running, Firefox and noVNC",
    parent: Some(&BASE),
    is_name_reserved: false,
    least_memory_mib: 2048,
    env: &[
        ("LANG", "C.UTF-8"),
        ("DISPLAY", ":0"),
        ("DBUS_SESSION_BUS_ADDRESS", "unix:abstract=sandboxd-desktop"),
        ("NO_AT_BRIDGE", "1"),
    ],
    start: Some("start-desktop"),
    ready: "start-desktop --check",
    packages: include_str!("../../templates/desktop/packages"),
    files: recipe_files!("desktop": "setup.sh",
        "computer.sh",
        "novnc_proxy.sh",
        "start.sh",
        "startxfce4.sh",
        "xdpyinfo.sh",
        "xvfb.sh"),
    ..BASE
};

/// It has Docker's files without being built on `docker`, because containers can run it too.
pub const MCP_GATEWAY: Stock = Stock {
    name: "mcp-gateway",
    description: "base, with Docker and a gateway to MCP servers on port 50005",
    parent: Some(&BASE),
    is_name_reserved: false,
    least_memory_mib: 1024,
    start: Some("start-mcp-gateway"),
    ready: "curl -sS localhost:50005/mcp",
    packages: DOCKER.packages,
    files: recipe_files!("mcp-gateway": "setup.sh",
        "command.sh",
        "requirements.txt",
        "start-gateway.sh",
        "gateway/__init__.py",
        "gateway/__main__.py",
        "gateway/catalog.py",
        "gateway/catalog.toml",
        "gateway/command.py",
        "gateway/config.py",
        "gateway/proxy.py",
        "gateway/service.py",
        "gateway/upstream.py";
        "setup-docker.sh" = "docker/setup.sh",
        "start.sh" = "docker/start.sh"),
    ..BASE
};

impl Stock {
    pub fn named(name: &str) -> Option<&'static Self> {
        STOCK.into_iter().find(|stock| stock.name == name)
    }

    /// The same, unless a team may have something of its own by that name.
    pub fn reserved(name: &str) -> Option<&'static Self> {
        Self::named(name).filter(|stock| stock.is_name_reserved)
    }

    pub fn cache_key(&self) -> String {
        let below = self.parent.map_or(Debian::SUITE.into(), Self::cache_key);
        let inputs =
            [&below, self.packages].into_iter().chain(self.files.iter().map(|file| file.1));
        format!("{}-{}", self.name, digest(&inputs.map(str::as_bytes).collect::<Vec<_>>()))
    }

    /// Returns the erofs image of the files that this template adds to its parent's. The image is
    /// built first if the cache lacks it.
    pub fn image(&self, cache: &Cache, debian: &Debian) -> Result<PathBuf> {
        let build = |entry: &Path, scratch: &Path| {
            let doing = format!("building the {} template's files", self.name);
            let (tree, height) = match self.parent {
                Some(parent) => {
                    (layer::build(&doing, self, &parent.image(cache, debian)?, debian, scratch)?, 1)
                }
                None => {
                    debian.install(&doing, &self.packages(), self.files[0].1, scratch)?;
                    (scratch.to_owned(), 0)
                }
            };
            pmem_base::build_base(&tree, &entry.join(IMAGE), Debian::EPOCH, height)
        };
        Ok(cache.entry(&self.cache_key(), build)?.join(IMAGE))
    }

    pub(crate) fn packages(&self) -> Vec<&str> {
        self.packages.split_whitespace().collect()
    }
}
