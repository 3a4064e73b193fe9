//! Writes an empty qcow2 overlay: four small writes, whatever the disk's size.
//!
//! The layout is version 3 of QEMU's `docs/interop/qcow2`. Cluster 0 is the header, 1 the refcount
//! table, 2 its one refcount block, and the empty L1 table starts at 3.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

const CLUSTER_BITS: u32 = 16;
const CLUSTER: u64 = 1 << CLUSTER_BITS;
/// What one L2 table, and so one L1 entry, covers.
const L2_SPAN: u64 = CLUSTER / 8 * CLUSTER;
/// The most that an L1 table of one cluster covers: 4 TiB.
const MAX_DISK_BYTES: u64 = CLUSTER / 8 * L2_SPAN;
const MAX_BACKING_PATH_BYTES: usize = 1023;
const HEADER_BYTES: u32 = 104;
const BACKING_FORMAT_EXTENSION: u32 = 0xE279_2ACA;
const BACKING_PATH_OFFSET: usize = 512;

/// The read-only disk under an overlay.
#[derive(Clone, Copy, Debug)]
pub struct Backing<'a> {
    /// As the hypervisor will open it.
    pub path: &'a str,
    /// `raw` or `qcow2`. It is always stated: a hypervisor that had to guess would take a header
    /// that a guest wrote into a raw disk at its word.
    pub format: &'a str,
    pub bytes: u64,
}

/// Turns the empty `file` into an overlay on `backing`.
pub fn create_overlay(file: &File, backing: Backing) -> io::Result<()> {
    if backing.bytes > MAX_DISK_BYTES || backing.path.len() > MAX_BACKING_PATH_BYTES {
        let message = "a disk may have at most 4 TiB, and its path at most 1023 bytes";
        return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
    }
    file.write_all_at(&header(backing), 0)?;
    file.write_all_at(&(2 * CLUSTER).to_be_bytes(), CLUSTER)?;
    file.write_all_at(&1_u16.to_be_bytes().repeat(4), 2 * CLUSTER)?;
    file.set_len(4 * CLUSTER)
}

fn header(backing: Backing) -> Vec<u8> {
    let small = |number: u64| u32::try_from(number).expect("sizes were checked").to_be_bytes();
    let mut header = [
        &b"QFI\xfb"[..],
        &3_u32.to_be_bytes(), // version
        &(BACKING_PATH_OFFSET as u64).to_be_bytes(),
        &small(backing.path.len() as u64),
        &CLUSTER_BITS.to_be_bytes(),
        &backing.bytes.to_be_bytes(),
        &[0; 4],                                 // not encrypted
        &small(backing.bytes.div_ceil(L2_SPAN)), // L1 entries
        &(3 * CLUSTER).to_be_bytes(),            // L1 table
        &CLUSTER.to_be_bytes(),                  // refcount table
        &1_u32.to_be_bytes(),                    // its clusters
        &[0; 12],                                // no internal snapshots
        &[0; 24],                                // no feature bits
        &4_u32.to_be_bytes(),                    // 16-bit refcounts
        &HEADER_BYTES.to_be_bytes(),
        &BACKING_FORMAT_EXTENSION.to_be_bytes(),
        &small(backing.format.len() as u64),
        backing.format.as_bytes(),
    ]
    .concat();
    // The zeros pad the extension and then end the list of extensions.
    header.resize(BACKING_PATH_OFFSET, 0);
    header.extend(backing.path.as_bytes());
    header
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;
    use std::process::Command;

    use super::*;

    #[test]
    fn qemu_img_finds_no_fault_in_an_overlay_of_any_size() {
        let qemu_img = crate::tool::find("qemu-img").expect("./dev installs qemu-utils");
        for bytes in [1 << 20, L2_SPAN, L2_SPAN + 512, 10 << 30, MAX_DISK_BYTES] {
            let scratch = tempfile::tempdir().unwrap();
            let (raw, path) = (scratch.path().join("raw"), scratch.path().join("overlay"));
            File::create(raw).unwrap().write_all_at(b"backing", 0).unwrap();
            let file = File::create(&path).unwrap();
            create_overlay(&file, Backing { path: "raw", format: "raw", bytes }).unwrap();
            assert!(file.metadata().unwrap().blocks() * 512 <= 4 * CLUSTER);

            let ask = |verb| Command::new(&qemu_img).arg(verb).arg(&path).output().unwrap();
            assert!(ask("check").status.success(), "{:?}", ask("check"));
            let info = String::from_utf8(ask("info").stdout).unwrap();
            assert!(info.contains(&format!("({bytes} bytes)")), "{info}");
            assert!(info.contains("backing file format: raw"), "{info}");
        }
    }

    #[test]
    fn a_disk_too_large_for_the_table_is_refused() {
        let backing = Backing { path: "raw", format: "raw", bytes: MAX_DISK_BYTES + 1 };
        assert!(create_overlay(&tempfile::tempfile().unwrap(), backing).is_err());
    }
}
