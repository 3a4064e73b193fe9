//! What the browsers' template has beyond `base`: Chromium, and the daemon's own program.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result};
use guest_image::{Cache, Debian, digest, parse_libraries};
use pmem_base::tool;

use crate::install::LAYER;
use crate::{Chromium, Settings};

/// The hidden command of our binary that calls [`serve`](super::serve).
pub const COMMAND: &str = "browser-vm";
pub(super) const READY_FILE: &str = "/dev/shm/browser-is-ready";
/// It has the program and the host's libraries for it, since those of `base` may be too old.
const FOLDER: &str = "/opt/sandboxd-browser";
const KEY_PREFIX: &str = "browser-program-";
const LOADER: &str = "ld-linux-x86-64.so.2";
/// This path still works after an upgrade has replaced the file.
const OWN_PROGRAM: &str = "/proc/self/exe";

/// The command line that starts our program inside the VM.
pub fn program() -> [String; 4] {
    [
        format!("{FOLDER}/{LOADER}"),
        "--library-path".into(),
        FOLDER.into(),
        format!("{FOLDER}/sandboxd"),
    ]
}

#[derive(Debug)]
pub struct TemplateFiles {
    /// Differs whenever the files do.
    pub id: String,
    pub start_command: String,
    pub ready_command: String,
    chromium: Chromium,
    /// A digest of our program.
    program: String,
}

impl TemplateFiles {
    /// The first call blocks while it reads our program.
    pub fn new(chromium: Chromium, settings: &Settings) -> Result<Self> {
        static PROGRAM_HASH: OnceLock<blake3::Hash> = OnceLock::new();
        let hash = match PROGRAM_HASH.get() {
            Some(hash) => hash,
            None => {
                let hash =
                    blake3::Hasher::new().update_reader(File::open(OWN_PROGRAM)?)?.finalize();
                PROGRAM_HASH.get_or_init(|| hash)
            }
        };
        let version = format!("{} {:?}", chromium.key(), chromium.built);
        // The settings are numbers and plain words.
        let (program, settings) = (program().join(" "), serde_json::to_string(settings)?);
        Ok(Self {
            id: digest(&[hash.as_bytes(), version.as_bytes()]),
            start_command: format!("exec {program} {COMMAND} '{settings}'"),
            ready_command: format!("until [ -e {READY_FILE} ]; do sleep 0.2; done"),
            chromium,
            program: digest(&[hash.as_bytes()]),
        })
    }

    /// The first call packs them, and removes the layers of the daemon's other versions from the cache.
    pub fn layers(&self, cache: &Cache) -> Result<[PathBuf; 2]> {
        let key = format!("{KEY_PREFIX}{}", self.program);
        let program = cache.entry(&key, pack_program)?.join(LAYER);
        let others = cache.keys(KEY_PREFIX)?.into_iter().filter(|other| *other != key);
        others.into_iter().try_for_each(|other| cache.remove(&other))?;
        Ok([self.chromium.layer(cache)?, program])
    }
}

fn pack_program(entry: &Path, tree: &Path) -> Result<()> {
    let folder = tree.join(&FOLDER[1..]);
    fs::create_dir_all(&folder)?;
    fs::copy(OWN_PROGRAM, folder.join("sandboxd")).context("copying the daemon's program")?;
    let mut list = tool::command("ldd")?;
    list.arg(format!("/proc/{}/exe", std::process::id()));
    for library in parse_libraries(&tool::run("listing the daemon's libraries", list)?) {
        fs::copy(&library, folder.join(library.file_name().unwrap_or_default()))?;
    }
    pmem_base::build_base(tree, &entry.join(LAYER), Debian::EPOCH, 2)
}
