//! Debian's OpenSSH server with its libraries, as an archive that runs in any image. Its scripts
//! are in `ssh/`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::libraries::libraries_in_tree;
use crate::{Cache, Debian, digest};

const PACKAGES: [&str; 2] = ["openssh-server", "libnss-wrapper"];
const PROGRAMS: [&str; 5] = [
    "usr/bin/ssh-keygen",
    "usr/lib/openssh/sftp-server",
    "usr/lib/openssh/sshd-auth",
    "usr/lib/openssh/sshd-session",
    "usr/sbin/sshd",
];
const PRELOADED: &str = "usr/lib/x86_64-linux-gnu/libnss_wrapper.so";
const RUN: &str = include_str!("../ssh/run.sh");
const SERVE: &str = include_str!("../ssh/serve.sh");
const SESSION: &str = include_str!("../ssh/session.sh");
const ARCHIVE: &str = "server.tar";

#[derive(Debug)]
pub struct SshServer;

impl SshServer {
    /// The folder of a guest in which the archive is unpacked.
    pub const PARENT: &str = "/var/cache/sandboxd";

    /// The name of the archive's one folder, and of its entry in the cache.
    fn name() -> String {
        let inputs = [Debian::SUITE, &PROGRAMS.join(" "), RUN, SERVE, SESSION];
        format!("ssh-{}", digest(&inputs.map(str::as_bytes)))
    }

    /// The program in a guest that serves one connection on its stdin and stdout.
    pub fn program() -> String {
        format!("{}/{}/serve", Self::PARENT, Self::name())
    }

    /// Returns the archive, which is built first if the cache lacks it.
    pub fn archive(cache: &Cache, debian: &Debian) -> Result<PathBuf> {
        let build = |entry: &Path, tree: &Path| {
            debian.unpack("fetching the SSH server", &PACKAGES, tree)?;
            let mut tar = tar::Builder::new(File::create(entry.join(ARCHIVE))?);
            for (path, content) in files(tree)? {
                let mut header = tar::Header::new_gnu();
                header.set_mode(0o755);
                header.set_mtime(Debian::EPOCH);
                header.set_size(content.len() as u64);
                tar.append_data(&mut header, Path::new(&Self::name()).join(path), &content[..])?;
            }
            Ok(tar.finish()?)
        };
        Ok(cache.entry(&Self::name(), build)?.join(ARCHIVE))
    }
}

fn files(tree: &Path) -> Result<BTreeMap<PathBuf, Vec<u8>>> {
    let mut files =
        BTreeMap::from([("serve".into(), SERVE.into()), ("session".into(), SESSION.into())]);
    let mut copies = vec![("lib", tree.join(PRELOADED))];
    for program in PROGRAMS.map(|path| tree.join(path)) {
        copies.extend(libraries_in_tree(tree, &program)?.into_iter().map(|path| ("lib", path)));
        files.insert(PathBuf::from(program.file_name().unwrap_or_default()), RUN.into());
        copies.push(("bin", program));
    }
    for (folder, path) in copies {
        let content = fs::read(&path).with_context(|| format!("reading {}", path.display()))?;
        files.insert(Path::new(folder).join(path.file_name().unwrap_or_default()), content);
    }
    Ok(files)
}
