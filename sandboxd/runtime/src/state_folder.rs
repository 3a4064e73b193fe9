//! The small tmpfs in which a running VMM may write its state. What it writes there is hostile.

use std::fs::File;
use std::io::{self, Read};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, Dir, Mode, OFlags};
use sandboxd_jail::{Jailed, inside};

/// Cloud Hypervisor writes about 60 KiB for each vCPU. A sparse file can be longer than its tmpfs.
const MAX_FILE_BYTES: u64 = 32 << 20;

/// Dropping this empties it.
#[derive(Debug)]
pub(crate) struct StateFolder(File);

impl StateFolder {
    pub fn open(vmm: &Jailed) -> io::Result<Self> {
        let folder = Self(File::open(format!("/proc/{}/root{}", vmm.pid(), inside::SAVING))?);
        // A daemon may have died while it was in use.
        folder.empty().map(|()| folder)
    }

    pub fn touch(&self, name: &str) -> Result<()> {
        self.file(name, OFlags::CREATE | OFlags::EXCL).map(drop)
    }

    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.file(name, OFlags::NONBLOCK)?.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    fn file(&self, name: &str, flags: OFlags) -> Result<File> {
        let flags = flags | OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        Ok(rustix::fs::openat(&self.0, name, flags, Mode::empty()).context(name.to_owned())?.into())
    }

    fn empty(&self) -> io::Result<()> {
        for entry in Dir::read_from(&self.0)? {
            // It fails for `.` and `..`, and whatever else stays harms only the VMM.
            let _ = rustix::fs::unlinkat(&self.0, entry?.file_name(), AtFlags::empty());
        }
        Ok(())
    }
}

impl Drop for StateFolder {
    fn drop(&mut self) {
        let _ = self.empty();
    }
}
