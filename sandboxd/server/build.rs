//! Puts the files of xterm.js in `OUT_DIR`, so that the daemon can carry them.
//!
//! They come from its makers' npm packages, which are read without npm and pinned by their hashes.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::read::GzDecoder;
use sha2::{Digest, Sha512};

const PACKAGES: &[Package] = &[
    Package {
        name: "xterm",
        version: "6.0.0",
        integrity: "sha512-TQwDdQGtwwDt+2cgKDLn0IRaSxYu1tSUjgKarSDkUM0ZNiSRXFpjxEsvc/Zgc5kq5omJ+V0a8/\
                    kIM2WD3sMOYg==",
        files: &[("lib/xterm.mjs", "xterm.js"), ("css/xterm.css", "xterm.css")],
    },
    Package {
        name: "addon-fit",
        version: "0.11.0",
        integrity: "sha512-jYcgT6xtVYhnhgxh3QgYDnnNMYTcf8ElbxxFzX0IZo+vabQqSPAjC3c1wJrKB5E19VwQei89QC\
                    iZZP86DCPF7g==",
        files: &[("lib/addon-fit.mjs", "addon-fit.js")],
    },
];

const SCOPE: &str = "xterm";
const DEFAULT_REGISTRY: &str = "https://registry.npmjs.org";
/// Names a folder that has the packages' tarballs. If it is set, nothing is fetched.
const TARBALLS_VARIABLE: &str = "SANDBOXD_NPM_TARBALLS";
/// The notices that the daemon serves and the .deb installs.
const LICENSES: &str = "dashboard/licenses.txt";

struct Package {
    /// Its name within `SCOPE`.
    name: &'static str,
    version: &'static str,
    /// The tarball's hash, as `npm view <package> dist.integrity` prints it.
    integrity: &'static str,
    /// Each file's path in the package, and its name in the dashboard.
    files: &'static [(&'static str, &'static str)],
}

fn main() -> Result<()> {
    // The hashes fix the result, so a change of registry or folder is no reason to run again.
    println!("cargo::rerun-if-changed={LICENSES}");
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").context("cargo sets OUT_DIR")?);
    let licenses = fs::read_to_string(LICENSES).with_context(|| format!("reading {LICENSES}"))?;

    for package in PACKAGES {
        let tarball = package.tarball(&out_dir).with_context(|| advice(package))?;
        ensure!(
            licenses.contains(extract(&tarball, "LICENSE")?.trim()),
            "{LICENSES} lacks the licence of {}; copy it there from the package",
            package.spec()
        );
        for (path, name) in package.files {
            write(&out_dir.join(name), extract(&tarball, path)?.as_bytes())?;
        }
    }
    Ok(())
}

impl Package {
    fn spec(&self) -> String {
        format!("@{SCOPE}/{}@{}", self.name, self.version)
    }

    /// Takes it from an earlier run, from the user's folder or from the registry, in that order.
    fn tarball(&self, out_dir: &Path) -> Result<Vec<u8>> {
        // This is the name that `npm pack` gives it.
        let file_name = format!("{SCOPE}-{}-{}.tgz", self.name, self.version);
        let cached = out_dir.join(&file_name);
        if let Ok(tarball) = fs::read(&cached).map_err(Into::into).and_then(|it| self.verify(it)) {
            return Ok(tarball);
        }
        let tarball = match variable(TARBALLS_VARIABLE) {
            Some(folder) => self.read(&Path::new(&folder).join(file_name))?,
            None => self.fetch()?,
        };
        write(&cached, &tarball)?;
        Ok(tarball)
    }

    fn read(&self, path: &Path) -> Result<Vec<u8>> {
        // Cargo runs this script in the crate's folder, and not in the user's.
        ensure!(path.is_absolute(), "{TARBALLS_VARIABLE} must be an absolute path");
        let reading = || format!("reading {}", path.display());
        self.verify(fs::read(path).with_context(reading)?).with_context(reading)
    }

    fn fetch(&self) -> Result<Vec<u8>> {
        let Self { name, version, .. } = self;
        let registry = variable("npm_config_registry").or_else(|| variable("NPM_CONFIG_REGISTRY"));
        let registry = registry.as_deref().unwrap_or(DEFAULT_REGISTRY).trim_end_matches('/');
        let url = format!("{registry}/@{SCOPE}/{name}/-/{name}-{version}.tgz");
        // The URL is left out, since a mirror's may hold a secret.
        download(&url).and_then(|it| self.verify(it)).context("fetching it from the npm registry")
    }

    fn verify(&self, tarball: Vec<u8>) -> Result<Vec<u8>> {
        let found = format!("sha512-{}", BASE64_STANDARD.encode(Sha512::digest(&tarball)));
        ensure!(found == self.integrity, "its hash is {found}, and should be {}", self.integrity);
        Ok(tarball)
    }
}

fn advice(missing: &Package) -> String {
    let specs: Vec<_> = PACKAGES.iter().map(Package::spec).collect();
    format!(
        "could not get {}, which the dashboard needs.\n\
         To fetch it through a mirror or a proxy, set npm_config_registry or https_proxy.\n\
         To build offline, run `npm pack {}` elsewhere, and set {TARBALLS_VARIABLE} to a folder \
         that has those files.",
        missing.spec(),
        specs.join(" ")
    )
}

/// curl does it, because an HTTP client would have to be compiled a second time for this script.
fn download(url: &str) -> Result<Vec<u8>> {
    let output = Command::new("curl")
        .args(["--fail", "--silent", "--show-error", "--location", "--connect-timeout", "15"])
        .args(["--max-time", "600", "--max-filesize", "32M", "--url", url])
        .output()
        .context("running curl")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(output.stdout)
}

fn extract(tarball: &[u8], path: &str) -> Result<String> {
    let wanted = Path::new("package").join(path);
    for entry in tar::Archive::new(GzDecoder::new(tarball)).entries()? {
        let mut entry = entry?;
        if entry.path()? == wanted {
            let mut text = String::new();
            entry.read_to_string(&mut text).with_context(|| format!("unpacking {path}"))?;
            return Ok(text);
        }
    }
    bail!("the package has no {path}")
}

fn write(path: &Path, content: &[u8]) -> Result<()> {
    fs::write(path, content).with_context(|| format!("writing {}", path.display()))
}

/// An empty variable counts as unset.
fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}
