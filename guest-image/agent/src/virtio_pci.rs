//! Reaches a virtio device's registers through the window that it has in its PCI configuration space
//! (virtio 1.2, section 4.1.4.9), past the kernel's driver.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

/// The kinds of capabilities, each of which says where a group of registers is.
pub const COMMON_CONFIG: u8 = 1;
pub const DEVICE_CONFIG: u8 = 4;
const WINDOW: u8 = 5;
const FIRST_CAPABILITY: usize = 0x34;
const VENDOR_CAPABILITY: u8 = 9;
// The fields of a `struct virtio_pci_cfg_cap`.
const BAR: usize = 4;
const OFFSET: usize = 8;
const LENGTH: usize = 12;
const DATA: usize = 16;

pub struct ConfigSpace {
    pub file: File,
    /// As it was when this was opened.
    pub bytes: [u8; 256],
}

impl ConfigSpace {
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        let (file, mut bytes) = (File::options().read(true).write(true).open(path)?, [0; 256]);
        file.read_exact_at(&mut bytes, 0)?;
        Ok(Self { file, bytes })
    }

    /// Points the window at one byte of a group of registers. Returns the place in `file` at which
    /// that byte is then read and written.
    pub fn select(&self, kind: u8, register: u32) -> io::Result<u64> {
        let (group, window) = (self.capability(kind)?, self.capability(WINDOW)?);
        let start =
            u32::from_le_bytes(std::array::from_fn(|byte| self.bytes[group + OFFSET + byte]));
        let write = |field, bytes: &[u8]| self.file.write_all_at(bytes, (window + field) as u64);
        write(BAR, &[self.bytes[group + BAR]])?;
        write(OFFSET, &(start + register).to_le_bytes())?;
        write(LENGTH, &1_u32.to_le_bytes())?;
        Ok((window + DATA) as u64)
    }

    fn capability(&self, kind: u8) -> io::Result<usize> {
        let linked_from = |at: usize| Some(usize::from(self.bytes[at])).filter(|&next| next != 0);
        std::iter::successors(linked_from(FIRST_CAPABILITY), |at| linked_from(at + 1))
            .find(|&at| (self.bytes[at], self.bytes[at + 3]) == (VENDOR_CAPABILITY, kind))
            .ok_or_else(|| io::Error::other(format!("a device lacks virtio's capability {kind}")))
    }
}
