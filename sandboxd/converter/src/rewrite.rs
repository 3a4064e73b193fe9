//! Rewrites a tar into the plain form that `mkfs.erofs` reads rightly: each folder comes before
//! what is in it, no path leads through a link, and a whiteout hides only what lower layers have.
//! Devices, and attributes that would steer overlayfs, are left out.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tar::{Archive, Builder, Entry, EntryType, Header};

/// Far below what overflows the stack of a program that walks the tree.
const MAX_DEPTH: usize = 256;
const MAX_PATH_BYTES: usize = 4095;
const MAX_NAME_BYTES: usize = 255;
const MAX_LINKS_FOLLOWED: usize = 40;
const BLOCK: u64 = 4096;
const WHITEOUT: &str = ".wh.";
const OPAQUE: &str = ".wh..wh..opq";
pub(crate) const TOO_LARGE: &str = "the files are too large for builds.max_unpacked_mib, or for the storage that the team has left";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    /// An image's layer, which may be compressed. Its whiteouts become those of overlayfs.
    Layer,
    /// The upper folder of an overlay, whose whiteouts have that form already.
    Overlay,
    /// A volume's files, in which no name has a special meaning.
    Volume,
}

/// How much an archive may hold.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Limits {
    pub bytes: u64,
    pub files: u64,
}

impl Limits {
    pub(crate) fn take(&mut self, bytes: u64) -> Result<()> {
        let bytes = bytes.div_ceil(BLOCK).max(1).saturating_mul(BLOCK);
        self.bytes = self.bytes.checked_sub(bytes).context(TOO_LARGE)?;
        self.files =
            self.files.checked_sub(1).context("there are too many files (builds.max_files)")?;
        Ok(())
    }
}

#[derive(Clone, PartialEq)]
enum Node {
    Folder,
    Symlink(PathBuf),
    Other,
}

type Records = Vec<(String, Vec<u8>)>;

struct Rewriter<W: Write> {
    kind: Kind,
    room: Limits,
    output: Builder<W>,
    /// What has been written, by its absolute path.
    nodes: BTreeMap<PathBuf, Node>,
    whiteouts: BTreeSet<PathBuf>,
}

pub(crate) fn rewrite(
    kind: Kind,
    input: impl Read,
    output: impl Write,
    room: Limits,
) -> Result<()> {
    let (output, nodes, whiteouts) = (Builder::new(output), BTreeMap::new(), BTreeSet::new());
    let mut rewriter = Rewriter { kind, room, output, nodes, whiteouts };
    rewriter.add_plain("/".as_ref(), EntryType::Directory)?;
    for entry in Archive::new(input).entries()? {
        let mut entry = entry.context("reading the archive")?;
        let name = checked_name(&entry.path_bytes())?;
        rewriter.add(&name, &mut entry).with_context(|| format!("unpacking {name:?}"))?;
    }
    rewriter.add_whiteouts()?;
    Ok(rewriter.output.into_inner()?.flush()?)
}

/// Makes it absolute.
pub(crate) fn checked_name(name: &[u8]) -> Result<PathBuf> {
    ensure!(name.len() < MAX_PATH_BYTES, "a name in the archive has over 4096 bytes");
    let path: PathBuf = Path::new("/").join(OsStr::from_bytes(name)).components().collect();
    ensure!(
        path.components().all(|part| part != Component::ParentDir),
        "{path:?} leads out of the tree"
    );
    ensure!(!name.contains(&0), "{path:?} has a null byte");
    Ok(path)
}

impl<W: Write> Rewriter<W> {
    fn add(&mut self, name: &Path, entry: &mut Entry<impl Read>) -> Result<()> {
        self.room.take(entry.size())?;
        let (old, is_layer) = (entry.header().clone(), self.kind == Kind::Layer);
        let is_whiteout =
            |name: &OsStr| is_layer && name.as_bytes().starts_with(WHITEOUT.as_bytes());
        let (Some(folder), Some(leaf)) = (name.parent(), name.file_name()) else { return Ok(()) };
        // What lies in such a folder is aufs's own bookkeeping.
        if old.entry_type() == EntryType::XGlobalHeader || folder.iter().any(is_whiteout) {
            return Ok(());
        }
        let path = self.make_folder(folder)?.join(leaf);
        if is_whiteout(leaf) {
            let hidden = &leaf.as_bytes()[WHITEOUT.len()..];
            ensure!(!matches!(hidden, b"" | b"." | b".."), "it is a whiteout of no file");
            if leaf == OPAQUE || !is_whiteout(OsStr::from_bytes(hidden)) {
                self.whiteouts.insert(path);
            }
            return Ok(());
        }

        let mut target = entry.link_name_bytes().unwrap_or_default().into_owned();
        let (kind, node) = match old.entry_type() {
            EntryType::Directory => (EntryType::Directory, Node::Folder),
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                (EntryType::Regular, Node::Other)
            }
            EntryType::Symlink => {
                let is_valid = (1..=MAX_PATH_BYTES).contains(&target.len()) && !target.contains(&0);
                ensure!(is_valid, "its target is empty, or has over 4096 bytes");
                (EntryType::Symlink, Node::Symlink(OsStr::from_bytes(&target).into()))
            }
            EntryType::Link => {
                let (linked, node) = self.find_linked(&target)?;
                if linked == path {
                    return Ok(());
                }
                ensure!(!linked.starts_with(&path), "it replaces the folder of its own target");
                target = relative(&linked).to_vec();
                (EntryType::Link, node)
            }
            EntryType::Fifo => (EntryType::Fifo, Node::Other),
            // It becomes the device 0:0, which is overlayfs's whiteout.
            EntryType::Char if self.kind == Kind::Overlay => (EntryType::Char, Node::Other),
            // A guest has its own /dev.
            EntryType::Char | EntryType::Block => return Ok(()),
            other => bail!("it has the unknown type {other:?}"),
        };
        let size = if kind == EntryType::Regular { entry.size() } else { 0 };
        let mut header = new_header(kind, old.mode()? & 0o7777, size)?;
        header.set_uid(u32::try_from(old.uid()?).context("its uid")?.into());
        header.set_gid(u32::try_from(old.gid()?).context("its gid")?.into());
        header.set_mtime(old.mtime()?.min(u32::MAX.into()));
        let mut records = match kind {
            EntryType::Symlink | EntryType::Link => vec![("linkpath".into(), target)],
            _ => self.attributes(entry)?,
        };
        records.push(("path".into(), relative(&path).to_vec()));
        let mut content = entry.take(size);
        self.write(&path, node, header, &records, &mut content)?;
        ensure!(content.limit() == 0, "the archive ends in the middle of it");
        Ok(())
    }

    /// Adds what is missing of a folder, and returns its path with no link in it.
    fn make_folder(&mut self, name: &Path) -> Result<PathBuf> {
        if self.nodes.get(name) == Some(&Node::Folder) {
            return Ok(name.into());
        }
        let (mut folder, mut left, mut links) = (PathBuf::from("/"), name.to_owned(), 0);
        loop {
            let mut parts = left.components();
            let Some(part) = parts.next() else { return Ok(folder) };
            let mut rest = parts.as_path().to_owned();
            match part {
                Component::ParentDir => drop(folder.pop()),
                Component::CurDir => {}
                _ => folder.push(part),
            }
            match self.nodes.get(&folder) {
                Some(Node::Folder) => {}
                Some(Node::Symlink(target)) => {
                    links += 1;
                    ensure!(links <= MAX_LINKS_FOLLOWED, "its way leads through too many links");
                    rest = target.join(rest);
                    folder.pop();
                }
                Some(Node::Other) => bail!("{folder:?} is not a folder"),
                None => {
                    self.room.take(0)?;
                    self.add_plain(&folder, EntryType::Directory)?;
                }
            }
            left = rest;
        }
    }

    fn find_linked(&mut self, target: &[u8]) -> Result<(PathBuf, Node)> {
        let name = checked_name(target)?;
        let folder = self.make_folder(name.parent().unwrap_or(&name))?;
        let linked = folder.join(name.file_name().unwrap_or_default());
        let node = self.nodes.get(&linked).filter(|&node| *node != Node::Folder).cloned();
        Ok((
            linked,
            node.with_context(|| format!("it links to {name:?}, which is no file of its layer"))?,
        ))
    }

    fn attributes(&self, entry: &mut Entry<impl Read>) -> Result<Records> {
        let mut kept = Records::new();
        for record in entry.pax_extensions()?.into_iter().flatten() {
            let record = record
                .context("an extended attribute of it is malformed, or holds a line break")?;
            let key = record.key().unwrap_or_default();
            let is_kept = match key.strip_prefix("SCHILY.xattr.").unwrap_or_default() {
                "security.capability" | "system.posix_acl_access" | "system.posix_acl_default" => {
                    true
                }
                "trusted.overlay.opaque" | "trusted.overlay.redirect" => self.kind == Kind::Overlay,
                name => name.starts_with("user."),
            };
            if is_kept {
                let fits =
                    key.len() <= MAX_NAME_BYTES && record.value_bytes().len() <= u16::MAX.into();
                ensure!(fits, "its attribute '{key:.255}' is too long");
                kept.push((key.into(), record.value_bytes().into()));
            }
        }
        Ok(kept)
    }

    /// They come last, since none of them applies to the layer's own files.
    fn add_whiteouts(&mut self) -> Result<()> {
        for mark in std::mem::take(&mut self.whiteouts) {
            let (Some(folder), Some(leaf)) = (mark.parent(), mark.file_name()) else { continue };
            let hidden = folder.join(OsStr::from_bytes(&leaf.as_bytes()[WHITEOUT.len()..]));
            let mark = match (self.nodes.get(folder), self.nodes.get(&hidden)) {
                (Some(Node::Folder), None) => mark,
                (Some(Node::Folder), Some(Node::Folder)) => hidden.join(OPAQUE),
                _ => continue,
            };
            // overlayfs ignores this mark on a layer's top folder.
            if mark != Path::new("/").join(OPAQUE) && !self.nodes.contains_key(&mark) {
                self.add_plain(&mark, EntryType::Regular)?;
            }
        }
        Ok(())
    }

    /// Adds an empty file or folder of root's.
    fn add_plain(&mut self, path: &Path, kind: EntryType) -> Result<()> {
        let node = if kind == EntryType::Directory { Node::Folder } else { Node::Other };
        let records = vec![("path".into(), relative(path).to_vec())];
        self.write(path, node, new_header(kind, 0o755, 0)?, &records, io::empty())
    }

    fn write(
        &mut self,
        path: &Path,
        node: Node,
        mut header: Header,
        records: &Records,
        content: impl Read,
    ) -> Result<()> {
        ensure!(path.iter().count() <= MAX_DEPTH, "it is over {MAX_DEPTH} folders deep");
        ensure!(path.as_os_str().len() <= MAX_PATH_BYTES, "its path has over 4096 bytes");
        let leaf = path.file_name().unwrap_or_default();
        ensure!(leaf.len() <= MAX_NAME_BYTES, "its name has over {MAX_NAME_BYTES} bytes");
        let is_folder = node == Node::Folder;
        if self.nodes.insert(path.into(), node) == Some(Node::Folder) && !is_folder {
            let inside = self.nodes.range(path.to_owned()..).skip(1).map(|(it, _)| it);
            let inside: Vec<_> = inside.take_while(|it| it.starts_with(path)).cloned().collect();
            inside.iter().for_each(|it| drop(self.nodes.remove(it)));
        }
        header.set_cksum();
        self.output.append_pax_extensions(records.iter().map(|(key, value)| (&**key, &**value)))?;
        Ok(self.output.append(&header, content)?)
    }
}

/// Its name and its target go in records before it, which keep any bytes as they are.
fn new_header(kind: EntryType, mode: u32, size: u64) -> Result<Header> {
    let mut header = Header::new_gnu();
    header.set_path("entry")?;
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_uid(0);
    header.set_gid(0);
    header.set_device_major(0)?;
    header.set_device_minor(0)?;
    Ok(header)
}

fn relative(path: &Path) -> &[u8] {
    match &path.as_os_str().as_bytes()[1..] {
        b"" => b".",
        name => name,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Each entry is a name, with `/` at its end for a folder, `>target` for a symbolic link or
    /// `=target` for a hard one.
    fn rewritten(entries: &[impl AsRef<str>]) -> Result<Vec<String>> {
        let (mut input, mut output) = (Builder::new(Vec::new()), Vec::new());
        for text in entries.iter().map(AsRef::as_ref) {
            let (name, target) = text.split_once(['>', '=']).unwrap_or((text, ""));
            let kind = match text.as_bytes().get(name.len()) {
                Some(b'>') => EntryType::Symlink,
                Some(_) => EntryType::Link,
                None if name.ends_with('/') => EntryType::Directory,
                None => EntryType::Regular,
            };
            let mut header = new_header(kind, 0o644, 0)?;
            header.set_cksum();
            input.append_pax_extensions([
                ("path", name.as_bytes()),
                ("linkpath", target.as_bytes()),
            ])?;
            input.append(&header, io::empty())?;
        }
        let room = Limits { bytes: 1 << 30, files: 1000 };
        rewrite(Kind::Layer, &input.into_inner()?[..], &mut output, room)?;
        let describe = |entry: io::Result<Entry<&[u8]>>| {
            let entry = entry?;
            let end = if entry.header().entry_type().is_dir() { "/" } else { "" };
            Ok(format!("{}{end}", entry.path()?.display()))
        };
        Archive::new(&output[..]).entries()?.skip(1).map(describe).collect()
    }

    #[test]
    fn links_are_followed_and_whiteouts_spare_the_layers_own_files() {
        let entries =
            ["lib>/usr/../usr/lib", "lib/a", ".wh.usr", "b", ".wh.b", ".wh.c", ".wh..wh.plnk/1"];
        let expected = ["lib", "usr/", "usr/lib/", "usr/lib/a", "b", ".wh.c", "usr/.wh..wh..opq"];
        assert_eq!(rewritten(&entries).unwrap(), expected);
        for (entries, why) in [
            (["a>a", "a/b"], "too many links"),
            (["a", "a/b"], "not a folder"),
            (["a/", "b=a"], "no file"),
        ] {
            assert!(format!("{:#}", rewritten(&entries).unwrap_err()).contains(why), "{why}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn each_entry_lies_in_a_folder_that_is_still_there(
            entries in prop::collection::vec(r"([ab]/){0,2}((\.wh\.)?[ab]|\.wh\.\.wh\.\.opq)(/|[>=](/|\.\./)?[ab](/[ab])?)?", 0..8),
        ) {
            let mut folders = BTreeSet::from([PathBuf::new()]);
            for name in rewritten(&entries).unwrap_or_default() {
                let path = PathBuf::from(&name);
                prop_assert!(folders.contains(path.parent().unwrap()), "{name}");
                if name.ends_with('/') {
                    folders.insert(path);
                } else {
                    folders.retain(|it| !it.starts_with(&path));
                }
            }
        }
    }
}
