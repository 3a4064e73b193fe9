//! A copy of a VMM with its libraries and firmware, which is the root of every jail.
//!
//! All jails mount the one copy, so they share its pages, and an upgrade of the host's packages
//! can't change a VMM under its snapshots.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use guest_image::{Cache, digest, libraries_in_tree, parse_libraries};
use pmem_base::tool;
use sandboxd_jail::{create_open_dir, inside};

const LOADER: &str = "lib64/ld-linux-x86-64.so.2";
pub(crate) const FIRMWARE: &str = "/firmware";

#[derive(Clone, Debug)]
pub struct Bundle {
    pub root: PathBuf,
    /// The program's path inside it.
    pub program: String,
}

impl Bundle {
    pub(crate) fn at(root: PathBuf, name: &str) -> Self {
        Self { root, program: format!("/bin/{name}") }
    }

    /// Creates a bundle from a program that is installed on the host.
    pub(crate) fn of_host_program(
        cache: &Cache,
        name: &str,
        program: &Path,
        firmware: &[PathBuf],
    ) -> Result<Self> {
        // `ldd` fails on a static program, which needs no libraries.
        let mut ldd = tool::command("ldd")?;
        ldd.arg(program);
        let libraries = parse_libraries(&tool::run("listing libraries", ldd).unwrap_or_default());

        let mut stamps = String::new();
        for path in libraries.iter().chain(firmware).map(PathBuf::as_path).chain([program]) {
            let file = fs::metadata(path).with_context(|| format!("reading {}", path.display()))?;
            stamps += &format!("{} {} {}\n", path.display(), file.size(), file.mtime());
        }
        let key = format!("{name}-{}", digest(&[stamps.as_bytes()]));
        let root = cache.entry(&key, |root, _| {
            Self::at(root.into(), name).fill(program, &libraries, firmware)
        })?;
        Ok(Self::at(root, name))
    }

    /// Bundles a program from an unpacked Debian tree, with that tree's libraries.
    pub(crate) fn fill_from_tree(
        &self,
        tree: &Path,
        program: &Path,
        firmware: &[PathBuf],
    ) -> Result<()> {
        self.fill(program, &libraries_in_tree(tree, program)?, firmware)
    }

    fn fill(&self, program: &Path, libraries: &[PathBuf], firmware: &[PathBuf]) -> Result<()> {
        fs::set_permissions(&self.root, Permissions::from_mode(0o755))?;
        for folder in [
            "/bin",
            "/lib64",
            FIRMWARE,
            inside::LIBRARIES,
            inside::DEV,
            inside::TEMPLATE,
            inside::VM,
        ] {
            create_open_dir(&self.path(folder))?;
        }
        let copy = |from: &Path, to: PathBuf| {
            fs::copy(from, &to)
                .and_then(|_| fs::set_permissions(&to, Permissions::from_mode(0o555)))
                .with_context(|| format!("copying {}", from.display()))
        };
        copy(program, self.path(&self.program))?;
        for (files, folder) in [(libraries, inside::LIBRARIES), (firmware, FIRMWARE)] {
            for file in files {
                let name = file.file_name().unwrap_or_default();
                let is_loader = Path::new(LOADER).ends_with(name);
                copy(
                    file,
                    if is_loader { self.path(LOADER) } else { self.path(folder).join(name) },
                )?;
            }
        }
        Ok(())
    }

    /// Translates a path inside the jail to the host's path.
    pub fn path(&self, inside: &str) -> PathBuf {
        self.root.join(inside.trim_start_matches('/'))
    }

    /// The command line that runs the program outside a jail.
    pub fn command_line(&self) -> Vec<PathBuf> {
        let (loader, program) = (self.path(LOADER), self.path(&self.program));
        if !loader.exists() {
            return vec![program];
        }
        vec![loader, "--library-path".into(), self.path(inside::LIBRARIES), program]
    }
}
