//! The initramfs: the agent as `/init`, and the kernel modules. Since the agent is here and not in
//! the root, any image can be a root.

use std::fs::{self, File};
use std::io::{self, Cursor};
use std::path::Path;

use cpio::NewcBuilder;
use guest_protocol::MODULE_DIR;

use crate::Kernel;

/// The agent, as a static program.
pub static AGENT: &[u8] = include_bytes!(env!("GUEST_AGENT"));

pub fn write_initramfs(kernel: &Kernel, path: &Path) -> io::Result<()> {
    let entry =
        |name: &str, mode, content| (NewcBuilder::new(name).mode(mode), Cursor::new(content));
    let mut entries =
        vec![entry("init", 0o100_755, AGENT.to_vec()), entry(MODULE_DIR, 0o040_755, Vec::new())];
    let mut modules = fs::read_dir(kernel.modules())?.collect::<io::Result<Vec<_>>>()?;
    modules.sort_by_key(fs::DirEntry::file_name);
    for module in modules {
        let name = format!("{MODULE_DIR}/{}", module.file_name().display());
        entries.push(entry(&name, 0o100_644, fs::read(module.path())?));
    }
    cpio::write_cpio(entries.into_iter(), File::create(path)?).map(drop)
}
