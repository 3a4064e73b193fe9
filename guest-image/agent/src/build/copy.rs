//! `POST /copy`: puts an upload's files where a Dockerfile's COPY would.

use std::fs::{self, Permissions};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::{PermissionsExt, lchown};
use std::path::{Component, Path, PathBuf};

use axum::body::Body;
use axum::extract::Query;
use axum::http::StatusCode;
use futures_util::TryStreamExt;
use guest_protocol::Copy;
use tokio_util::io::{StreamReader, SyncIoBridge};
use walkdir::WalkDir;

use crate::error::{Error, blocking};
use crate::users::User;

pub async fn copy(Query(copy): Query<Copy>, body: Body) -> Result<StatusCode, Error> {
    let body =
        SyncIoBridge::new(StreamReader::new(body.into_data_stream().map_err(io::Error::other)));
    blocking(move || {
        let mut body = BufReader::with_capacity(256 << 10, body);
        let copied = receive(&copy, &mut body);
        // The daemon sends all of it before it reads the answer.
        let _ = io::copy(&mut body, &mut io::sink());
        copied.map(|()| StatusCode::NO_CONTENT)
    })
    .await
}

fn receive(copy: &Copy, body: &mut impl BufRead) -> Result<(), Error> {
    let owner = User::named(&copy.owner)?;
    // The files are moved into place, so they must be on the destination's file system.
    let nearest = Path::new(&copy.destination).ancestors().find(|folder| folder.is_dir());
    let staged = tempfile::tempdir_in(nearest.unwrap_or(Path::new("/")))
        .map_err(|error| Error::io(format!("copying to {}", copy.destination), error))?;
    // The library's own message is only the outermost of a chain.
    let unreadable =
        |error| Error::invalid(format!("unpacking the upload: {:#}", anyhow::Error::new(error)));
    stage(body, staged.path(), &owner, copy.mode).map_err(unreadable)?;
    let source = find(staged.path(), &copy.source)?;
    let mut destination = PathBuf::from(&copy.destination);
    let mut place = || {
        if is_folder(&source) {
            make_folders(&destination, &owner)?;
            return merge(&source, &destination);
        }
        if copy.destination.ends_with('/') || destination.is_dir() {
            destination.push(source.file_name().unwrap_or_default());
        }
        make_folders(destination.parent().unwrap_or(Path::new("/")), &owner)?;
        merge(&source, &destination)
    };
    place().map_err(|error| Error::io(format!("copying to {}", copy.destination), error))
}

fn stage(
    body: &mut impl BufRead,
    folder: &Path,
    owner: &User,
    mode: Option<u32>,
) -> io::Result<()> {
    let tar: Box<dyn Read> = match body.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(body)),
        _ => Box::new(body),
    };
    tar::Archive::new(tar).unpack(folder)?;
    for entry in WalkDir::new(folder).min_depth(1) {
        let entry = entry?;
        lchown(entry.path(), Some(owner.uid), Some(owner.gid))?;
        if let Some(mode) = mode.filter(|_| !entry.path_is_symlink()) {
            fs::set_permissions(entry.path(), Permissions::from_mode(mode))?;
        }
    }
    Ok(())
}

/// The upload holds only what a pattern matched, so that needn't be matched again.
fn find(staged: &Path, source: &str) -> Result<PathBuf, Error> {
    let parts =
        || Path::new(source).components().filter(|part| matches!(part, Component::Normal(_)));
    let exact = staged.join(parts().collect::<PathBuf>());
    if exact.symlink_metadata().is_ok() {
        return Ok(exact);
    }
    let is_plain =
        |part: &Component| !part.as_os_str().to_string_lossy().contains(['*', '?', '[', '{']);
    let above = staged.join(parts().take_while(is_plain).collect::<PathBuf>());
    let matches: Vec<_> =
        fs::read_dir(&above).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    match &matches[..] {
        [] => Err(Error::invalid(format!("the upload has no file that matches '{source}'"))),
        // `app-*.jar` may be given a new name, whereas `folder/*` stands for its folder.
        [only] if !is_folder(only) && !source.ends_with('*') => Ok(only.clone()),
        _ => Ok(above),
    }
}

fn make_folders(folder: &Path, owner: &User) -> io::Result<()> {
    let missing: Vec<_> = folder.ancestors().take_while(|folder| !folder.is_dir()).collect();
    for folder in missing.into_iter().rev() {
        fs::create_dir(folder)?;
        lchown(folder, Some(owner.uid), Some(owner.gid))?;
    }
    Ok(())
}

/// A folder that is there already, or that a link leads to, keeps its owner and its other files.
fn merge(from: &Path, to: &Path) -> io::Result<()> {
    if !(is_folder(from) && to.is_dir()) {
        return fs::rename(from, to);
    }
    fs::read_dir(from)?.try_for_each(|child| {
        child.and_then(|child| merge(&child.path(), &to.join(child.file_name())))
    })
}

fn is_folder(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| found.is_dir())
}
