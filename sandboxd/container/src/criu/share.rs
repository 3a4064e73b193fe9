//! Memory templates: rewrites a checkpoint so that its processes map their pages from files.
//!
//! Each anonymous mapping becomes a private mapping of such a file, which differs in three ways.
//! `MADV_DONTNEED` brings back the saved bytes instead of zeros, `MADV_FREE` fails, and `mremap`
//! grows the mapping into whatever follows in the file. The allocators of glibc and CPython rely on
//! none of those, but jemalloc, Go and V8 do, so a process is rewritten only if all of its code is
//! known.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use prost::Message;

use super::image::{
    self, AddressSpace, Area, Image, MountPoint, OpenFile, PagesHead, Regular, Run,
};
use crate::root::PAGES;

const PAGE: u64 = 4096;
/// Below this size, copying an area is faster than mapping it.
const MIN_BYTES: u64 = 128 << 10;
/// The size of the hole after the last area. Without it, a mapping that grew past the end of the
/// file would raise SIGBUS.
const TAIL_BYTES: u64 = 256 << 30;

// From CRIU's image.h, pagemap.h and fdinfo.proto.
const IS_REGULAR: u32 = 1;
const IS_HEAP: u32 = 1 << 5;
const IS_PRIVATE_FILE: u32 = 1 << 6;
const IS_PRIVATE_ANONYMOUS: u32 = 1 << 9;
const IS_PRESENT: u32 = 1 << 2;
const REGULAR_FILE: i32 = 1;

const PYTHON: &str = "/usr/bin/python3.13";
const MODULES: &str = "/usr/lib/python3.13/lib-dynload/";
const LIBRARY_FOLDER: &str = "/usr/lib/x86_64-linux-gnu/";
/// What Debian's Python and its own modules link to, and what libc loads to resolve a name.
#[rustfmt::skip]
const LIBRARIES: &[&str] = &[
    "ld-linux-x86-64", "libbz2", "libc", "libcap", "libcrypto", "libexpat", "libffi", "liblzma",
    "libm", "libnss_myhostname", "libreadline", "libsqlite3", "libssl", "libtinfo", "libuuid",
    "libz", "libzstd",
];

/// Which processes of Debian's Python are rewritten.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trust {
    /// Only processes that have loaded nothing but Python's own modules.
    StandardLibrary,
    /// All processes, because our tests cover this template's packages.
    StockPackages,
}

impl Trust {
    fn covers(self, code: &str) -> bool {
        let library = code.strip_prefix(LIBRARY_FOLDER).and_then(|name| name.split_once(".so"));
        // The `mmap` module lets a program create anonymous memory and call `madvise` on it.
        let is_module = code.strip_prefix(MODULES).is_some_and(|name| !name.starts_with("mmap."));
        self == Self::StockPackages
            || code == PYTHON
            || is_module
            || library.is_some_and(|(name, _)| LIBRARIES.contains(&name))
    }
}

/// Moves pages out of the checkpoint in `folder`, into one file per process in `shared`. Blocks on
/// disk I/O.
///
/// Each process needs its own file. With a single file, CRIU would let a child inherit its parent's
/// mapping of the same addresses, at the parent's offset.
pub fn share_pages(folder: &Path, shared: &Path, trust: Trust) -> Result<()> {
    let mounts = image::named(folder, "mountpoints-")?.pop().context("it has no mounts")?;
    let mounts: Vec<MountPoint> = Image::read(&mounts)?.decode()?;
    // A symlink in the container's image may have redirected this mount.
    let Some(mount) = mounts.iter().find(|mount| mount.path == PAGES.as_bytes()) else {
        return Ok(());
    };
    let mut files = Image::read(&folder.join("files.img"))?;
    let open: Vec<OpenFile> = files.decode()?;
    let mut id = open.iter().map(|file| file.id).max().unwrap_or_default();
    let paths: HashMap<u64, _> = (open.iter())
        .filter_map(|it| Some((it.id.into(), str::from_utf8(&it.regular.as_ref()?.path).ok()?)))
        .collect();

    for path in image::named(folder, "mm-")? {
        let mut image = Image::read(&path)?;
        let mut space: AddressSpace = image.decode()?.pop().context("an address space is empty")?;
        let is_code = |area: &&Area| area.protection & libc::PROT_EXEC != 0 && area.file != 0;
        let is_known = |area: &Area| paths.get(&area.file).is_some_and(|it| trust.covers(it));
        let is_safe = paths.get(&space.program.into()) == Some(&PYTHON)
            && space.areas.iter().filter(is_code).all(is_known);
        // Skip an image that doesn't round-trip: a later CRIU may have fields that we would drop.
        if !is_safe || image.entries != [space.encode_to_vec()] {
            continue;
        }
        id += 1;
        let (file, mut end) = (File::create_new(shared.join(id.to_string()))?, 0);
        let mut moved: Vec<_> = space.areas.iter_mut().filter(|it| is_plain(it)).collect();
        for area in &mut moved {
            (area.file, area.offset, area.file_flags) = (id.into(), end, Some(0));
            area.flags &= !libc::MAP_ANONYMOUS;
            area.status ^= IS_PRIVATE_ANONYMOUS | IS_PRIVATE_FILE;
            end += area.end - area.start;
        }
        let name =
            path.file_name().unwrap_or_default().to_string_lossy().replace("mm-", "pagemap-");
        move_pages(folder, &name, &moved, &file)?;
        file.set_len(end + TAIL_BYTES)?;
        image.entries.clear();
        image.push(&space);
        image.write(&path)?;
        let mount = Some(mount.id.try_into()?);
        let regular =
            Some(Regular { id, path: format!("{PAGES}/{id}").into(), mount, ..Regular::default() });
        files.push(&OpenFile { kind: REGULAR_FILE, id, regular });
    }
    files.write(&folder.join("files.img"))
}

fn is_plain(area: &Area) -> bool {
    let sizes = 1 << libc::MADV_HUGEPAGE | 1 << libc::MADV_NOHUGEPAGE;
    area.status & !IS_HEAP == IS_REGULAR | IS_PRIVATE_ANONYMOUS
        && area.protection == libc::PROT_READ | libc::PROT_WRITE
        && area.flags & !libc::MAP_NORESERVE == libc::MAP_PRIVATE | libc::MAP_ANONYMOUS
        && area.advice.unwrap_or_default() & !sizes == 0
        && area.end - area.start >= MIN_BYTES
}

/// Moves the pages that lie in `areas` from CRIU's pages image to `shared`. `areas` must be in
/// ascending order.
fn move_pages(folder: &Path, pagemap: &str, areas: &[&mut Area], shared: &File) -> Result<()> {
    let mut image = Image::read(&folder.join(pagemap))?;
    let head = PagesHead::decode(&image.entries.first().context("a pagemap is empty")?[..])?;
    let path = folder.join(format!("pages-{}.img", head.file));
    let mut old = BufReader::with_capacity(1 << 20, File::open(&path)?);
    fs::remove_file(&path)?;
    let mut new = BufWriter::new(File::create_new(&path)?);

    let mut buffer = Vec::new();
    for entry in image.entries.split_off(1) {
        let run = Run::decode(&entry[..])?;
        anyhow::ensure!(run.flags.is_some_and(|it| it & IS_PRESENT != 0), "a page is missing");
        let (mut start, end) =
            (run.start, run.start + run.count.unwrap_or(run.old_count.into()) * PAGE);
        while start < end {
            let next = areas.get(areas.partition_point(|area| area.end <= start));
            let stop = match next {
                Some(area) if area.start <= start => {
                    let stop = end.min(area.end).min(start + (1 << 20));
                    buffer.resize(usize::try_from(stop - start)?, 0);
                    old.read_exact(&mut buffer)?;
                    shared.write_all_at(&buffer, area.offset + start - area.start)?;
                    stop
                }
                _ => {
                    let stop = next.map_or(end, |area| end.min(area.start));
                    io::copy(&mut old.by_ref().take(stop - start), &mut new)?;
                    let count = Some((stop - start) / PAGE);
                    image.push(&Run { start, old_count: 0, count, flags: run.flags });
                    stop
                }
            };
            start = stop;
        }
    }
    new.flush()?;
    image.write(&folder.join(pagemap))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_pythons_own_code_is_known() {
        let covers = |path: &str| Trust::StandardLibrary.covers(path);
        assert!(covers("/usr/lib/x86_64-linux-gnu/libz.so.1.3.1"));
        assert!(covers(&format!("{MODULES}_ssl.cpython-313-x86_64-linux-gnu.so")));
        assert!(!covers(&format!("{MODULES}mmap.cpython-313-x86_64-linux-gnu.so")));
        assert!(!covers("/usr/lib/x86_64-linux-gnu/libjemalloc.so.2"));
        assert!(!covers("/usr/local/lib/python3.13/dist-packages/pyarrow/libarrow.so"));
    }
}
