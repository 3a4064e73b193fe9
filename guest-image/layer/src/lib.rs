//! Packs an overlay's upper folder as a tar, with its whiteouts as overlayfs keeps them. A VM's
//! agent does that, and a container's supervisor, since no container may read overlayfs's
//! attributes.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use rustix::fs::{lgetxattr, llistxattr};
use tar::{Builder, EntryType, Header};
use walkdir::WalkDir;

/// Linux's limit for one attribute, and for the list of their names.
const ATTRIBUTE_BYTES: usize = 64 << 10;

pub fn pack(upper: &Path, out: impl Write) -> io::Result<()> {
    let (mut tar, mut first_names) = (Builder::new(out), HashMap::new());
    let mut buffers = [vec![0; ATTRIBUTE_BYTES], vec![0; ATTRIBUTE_BYTES]];
    for entry in WalkDir::new(upper).min_depth(1) {
        let entry = entry?;
        let (path, found) = (entry.path(), entry.metadata()?);
        let (name, kind) = (path.strip_prefix(upper).map_err(io::Error::other)?, found.file_type());
        let is_whiteout = kind.is_char_device() && found.rdev() == 0;
        if !(kind.is_file() || kind.is_dir() || kind.is_symlink() || kind.is_fifo() || is_whiteout)
        {
            continue;
        }
        let mut header = Header::new_gnu();
        header.set_metadata(&found);
        if kind.is_file() && found.nlink() > 1 {
            let first = first_names.entry(found.ino()).or_insert_with(|| name.to_owned());
            if first != name {
                header.set_entry_type(EntryType::Link);
                header.set_size(0);
                tar.append_link(&mut header, name, first)?;
                continue;
            }
        }
        append_attributes(&mut tar, path, &mut buffers)?;
        if kind.is_symlink() {
            tar.append_link(&mut header, name, fs::read_link(path)?)?;
        } else if kind.is_file() {
            tar.append_data(&mut header, name, File::open(path)?.take(found.len()))?;
        } else {
            tar.append_data(&mut header, name, io::empty())?;
        }
    }
    tar.into_inner()?.flush()
}

fn append_attributes(
    tar: &mut Builder<impl Write>,
    path: &Path,
    [names, value]: &mut [Vec<u8>; 2],
) -> io::Result<()> {
    let length = llistxattr(path, &mut names[..])?;
    let mut records = Vec::new();
    for name in String::from_utf8_lossy(&names[..length]).split_terminator('\0') {
        // The rest of overlayfs's notes hold for this mount alone.
        if name
            .strip_prefix("trusted.overlay.")
            .is_none_or(|note| ["opaque", "redirect"].contains(&note))
        {
            let length = lgetxattr(path, name, &mut value[..])?;
            records.push((format!("SCHILY.xattr.{name}"), value[..length].to_vec()));
        }
    }
    tar.append_pax_extensions(records.iter().map(|(name, value)| (name.as_str(), value.as_slice())))
}
