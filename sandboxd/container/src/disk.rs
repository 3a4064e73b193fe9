//! A container's disk: ext4 in a sparse file, whose size is the disk's limit. The container can
//! access only the files and never the raw blocks, so the host can safely mount it.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use sandboxd_jail::inside;

use crate::loop_device::LoopDevice;
use crate::{DISK_FILE, supervisor_root};

pub const MOUNTED: &str = "/disk";

/// A disk that is mounted, but not yet attached to the file tree.
pub struct Disk {
    file: File,
    tree: OwnedFd,
}

fn path() -> String {
    format!("{}/{DISK_FILE}", inside::VM)
}

impl Disk {
    /// Mounts a copy of `blank`. The copy has no file name until [`Self::attach`].
    pub fn copy_of(blank: &File) -> Result<Self> {
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let file = rustix::fs::open(inside::VM, flags, Mode::RUSR | Mode::WUSR)?.into();
        pmem_base::sparse::copy(blank, &file)?;
        Self::mount(file)
    }

    /// Mounts the disk file that the daemon has written to the slot's folder.
    pub fn open_existing() -> Result<Self> {
        Self::mount(File::options().read(true).write(true).open(path())?)
    }

    fn mount(file: File) -> Result<Self> {
        let flags = ["noinit_itable", "no_prefetch_block_bitmaps"];
        let tree = LoopDevice::of(&file)?.mount("ext4", &flags)?;
        for name in ["upper", "work"] {
            match rustix::fs::mkdirat(&tree, name, Mode::from_raw_mode(0o755)) {
                Err(rustix::io::Errno::EXIST) => {}
                other => other.with_context(|| format!("creating the disk's {name}"))?,
            }
        }
        Ok(Self { tree, file })
    }

    pub fn attach(self) -> Result<()> {
        if !fs::exists(path())? {
            let open = format!("/proc/self/fd/{}", self.file.as_raw_fd());
            rustix::fs::linkat(CWD, open, CWD, path(), AtFlags::SYMLINK_FOLLOW)?;
        }
        supervisor_root::attach(self.tree, MOUNTED)
    }
}

/// Syncs the disk and empties its journal, so that nothing is written while the daemon reads the
/// file. Freezing the file system would do that too, but a freeze would outlive a killed supervisor
/// and pin the disk forever.
pub fn flush() -> Result<()> {
    let folder = File::open(MOUNTED)?;
    rustix::fs::syncfs(&folder).context("flushing the disk")?;
    sandboxd_sys::fs::checkpoint_ext4_journal(&folder).context("emptying the disk's journal")
}
