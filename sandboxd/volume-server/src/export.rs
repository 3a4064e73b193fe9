//! Writes a volume as a tar, from which the daemon makes a dataset's image.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result};
use rustix::fs::FileType;
use tar::{Builder, EntryType, Header};
use volume_protocol::{Attr, FileId};

use crate::tree::Tree;

/// Sockets and devices are left out, since they can't be used on a volume.
pub fn export(tree: &Tree, out: impl Write) -> Result<()> {
    let mut tar = Builder::new(BufWriter::with_capacity(256 << 10, out));
    let mut first_names = HashMap::new();
    tree.walk(|path, attr| {
        let appended = append(&mut tar, tree, path, attr, &mut first_names);
        appended.with_context(|| format!("packing {:?}", OsStr::from_bytes(path)))?;
        anyhow::Ok(None::<()>)
    })?;
    Ok(tar.into_inner()?.flush()?)
}

fn append(
    tar: &mut Builder<impl Write>,
    tree: &Tree,
    path: &[u8],
    attr: &Attr,
    first_names: &mut HashMap<FileId, Vec<u8>>,
) -> io::Result<()> {
    let (name, mut header) = (OsStr::from_bytes(path), Header::new_gnu());
    let kind = match FileType::from_raw_mode(attr.ownership.mode) {
        FileType::RegularFile => EntryType::Regular,
        FileType::Directory => EntryType::Directory,
        FileType::Symlink => EntryType::Symlink,
        FileType::Fifo => EntryType::Fifo,
        _ => return Ok(()),
    };
    header.set_entry_type(kind);
    header.set_mode(attr.ownership.mode & 0o7777);
    header.set_uid(attr.ownership.uid.into());
    header.set_gid(attr.ownership.gid.into());
    header.set_mtime(attr.modified.seconds.try_into().unwrap_or(0));
    header.set_size(0);
    if kind.is_file() && attr.links > 1 {
        let first = first_names.entry(attr.id).or_insert_with(|| path.into());
        if first != path {
            header.set_entry_type(EntryType::Link);
            return tar.append_link(&mut header, name, OsStr::from_bytes(first));
        }
    }
    let found = tree.at(path, Some(attr.id))?;
    if kind.is_symlink() {
        return tar.append_link(&mut header, name, OsStr::from_bytes(&tree.read_link(&found)?));
    }
    if !kind.is_file() {
        return tar.append_data(&mut header, name, io::empty());
    }
    header.set_size(attr.size);
    tar.append_data(&mut header, name, File::from(tree.open(&found, false)?).take(attr.size))
}
