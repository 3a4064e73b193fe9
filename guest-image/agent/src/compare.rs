//! `POST /listings` and `POST /contents`, with which the daemon compares two guests' files. No
//! user's process runs in such a guest, so the files don't change meanwhile.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use axum::Json;
use axum::extract::State;
use guest_protocol::compare::{FileContent, FolderEntry, MAX_TEXT_BYTES, ReadContents};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use rustix::fs::{AtFlags, CWD, FileType, StatxAttributes, StatxFlags, statat, statfs, statx};
use rustix::mount::{OpenTreeFlags, open_tree};
use rustix::process::fchdir;
use tokio::task::spawn_blocking;

use crate::agent::Agent;
use crate::error::Error;

const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

pub async fn listings(
    State(agent): State<Arc<Agent>>,
    Json(paths): Json<Vec<String>>,
) -> Result<Json<Vec<Vec<FolderEntry>>>, Error> {
    for_each(paths, move |folder| {
        let upper = agent.vm.as_ref().map(|vm| &vm.upper);
        let entries = fs::read_dir(folder)?.map(|entry| describe(&entry?.path(), upper));
        entries.filter_map(Result::transpose).collect()
    })
    .await
}

pub async fn contents(
    Json(ReadContents { paths, with_text }): Json<ReadContents>,
) -> Result<Json<Vec<FileContent>>, Error> {
    for_each(paths, move |path| {
        let (mut file, mut start) = (File::open(path)?, Vec::new());
        (&mut file).take(MAX_TEXT_BYTES + 1).read_to_end(&mut start)?;
        let digest =
            blake3::Hasher::new().update(&start).update_reader(file)?.finalize().to_string();
        let may_be_text = with_text && start.len() as u64 <= MAX_TEXT_BYTES && !start.contains(&0);
        Ok(FileContent {
            digest,
            text: may_be_text.then(|| String::from_utf8(start).ok()).flatten(),
        })
    })
    .await
}

async fn for_each<T: Send + 'static>(
    paths: Vec<String>,
    read: impl Fn(&Path) -> io::Result<T> + Send + 'static,
) -> Result<Json<Vec<T>>, Error> {
    let read = move |encoded: String| {
        let path = PathBuf::from(OsString::from_vec(percent_decode_str(&encoded).collect()));
        // Only a guest that lacks these calls answers 404.
        read(&locate(&path))
            .map_err(|error| Error::invalid(format!("reading {}: {error}", path.display())))
    };
    let all = spawn_blocking(move || paths.into_iter().map(read).collect::<Result<_, _>>()).await;
    all.map_err(|error| Error::io("reading files", error))?.map(Json)
}

/// A sandbox can lead a boot to mount something over its files, by a link in place of the mount
/// point. So they are read in a copy of the root's mount, which has no others. A container can't
/// make that copy, and neither can it move its mounts.
fn locate(path: &Path) -> PathBuf {
    static HAS_ENTERED_COPY: LazyLock<bool> = LazyLock::new(|| {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        open_tree(CWD, "/", flags).is_ok_and(|tree| fchdir(&*Box::leak(Box::new(tree))).is_ok())
    });
    match *HAS_ENTERED_COPY && !is_on_bare_disk(path) {
        true => relative(path),
        false => path.into(),
    }
}

fn relative(path: &Path) -> PathBuf {
    Path::new(".").join(path.strip_prefix("/").unwrap_or(path))
}

/// Some folders are mounted from the disk itself.
fn is_on_bare_disk(path: &Path) -> bool {
    statfs(path).is_ok_and(|it| it.f_type == libc::EXT4_SUPER_MAGIC)
}

fn describe(path: &Path, upper: Option<&File>) -> io::Result<Option<FolderEntry>> {
    let found =
        statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::BASIC_STATS | StatxFlags::BTIME)?;
    let kind = FileType::from_raw_mode(found.stx_mode.into());
    if found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)
        && (kind != FileType::Directory || !is_on_bare_disk(path))
    {
        return Ok(None);
    }
    // overlayfs answers for the topmost file that it has. erofs calls each file immutable and knows
    // no time of birth. Root in a VM could forge both on its disk, so a VM also looks there.
    let is_in_upper = |upper| statat(upper, relative(path), AtFlags::SYMLINK_NOFOLLOW).is_ok();
    let is_in_layers = found.stx_attributes.contains(StatxAttributes::IMMUTABLE)
        && found.stx_mask & StatxFlags::BTIME.bits() == 0
        && !upper.is_some_and(is_in_upper);
    let encode = |name: &std::ffi::OsStr| percent_encode(name.as_bytes(), ESCAPED).to_string();
    let target = (kind == FileType::Symlink).then(|| fs::read_link(path)).transpose()?;
    Ok(Some(FolderEntry {
        name: encode(path.file_name().unwrap_or_default()),
        mode: found.stx_mode.into(),
        uid: found.stx_uid,
        gid: found.stx_gid,
        size: if kind == FileType::RegularFile { found.stx_size } else { 0 },
        target: target.map(|target| encode(target.as_os_str())),
        layer_inode: is_in_layers.then_some(found.stx_ino),
    }))
}
