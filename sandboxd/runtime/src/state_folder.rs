//! The small tmpfs to which a running VMM writes its state. Its contents are untrusted.

use std::fs::File;
use std::io::{self, Read};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, Dir, Mode, OFlags};
use sandboxd_jail::{Jailed, inside};

/// Cloud Hypervisor writes about 60 KiB for each vCPU. A sparse file can be longer than its tmpfs.
const MAX_FILE_BYTES: u64 = 32 << 20;

/// A handle to the tmpfs, which empties it when dropped.
#[derive(Debug)]
pub(crate) struct StateFolder(File);

impl StateFolder {
    pub fn open(vmm: &Jailed) -> io::Result<Self> {
        let folder = Self(File::open(format!("/proc/{}/root{}", vmm.pid(), inside::SAVING))?);
        // An earlier daemon may have died and left files here.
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
            // This fails for `.` and `..`. Anything else that can't be removed harms only the VMM.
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
