//! Describes a file as E2B's `EntryInfo`.

use std::fs::{self, Metadata};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use jiff::Timestamp;
use serde::Serialize;

use super::metadata::Labels;
use crate::error::{Code, Error};
use crate::users::Names;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    name: String,
    r#type: &'static str,
    path: String,
    /// Protobuf's JSON form has 64-bit numbers as text.
    size: String,
    mode: u32,
    permissions: String,
    owner: String,
    group: String,
    modified_time: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    symlink_target: Option<String>,
    is_symlink: bool,
    metadata: Labels,
}

impl Entry {
    pub fn of(path: &Path, names: &Names) -> Result<Self, Error> {
        let own = fs::symlink_metadata(path).map_err(|error| unreadable(path, error))?;
        // A link has the type and mode of what it points to, if that exists.
        let target = own.is_symlink().then(|| fs::metadata(path).ok()).flatten();
        let shown = target.as_ref().unwrap_or(&own);
        let symlink_target = own
            .is_symlink()
            .then(|| fs::canonicalize(path).or_else(|_| fs::read_link(path)).ok())
            .flatten();
        // Clients fail a whole listing on a year outside 1 to 9999.
        let seconds = own.mtime().clamp(-62_135_510_400, Timestamp::MAX.as_second() - 1);
        let nanos = own.mtime_nsec().try_into().unwrap_or(0);
        Ok(Self {
            name: path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into(),
            r#type: match shown.file_type() {
                kind if kind.is_dir() => "FILE_TYPE_DIRECTORY",
                kind if kind.is_file() => "FILE_TYPE_FILE",
                kind if kind.is_symlink() => "FILE_TYPE_SYMLINK",
                _ => "FILE_TYPE_UNSPECIFIED",
            },
            path: path.to_string_lossy().into(),
            size: own.size().to_string(),
            mode: shown.mode() & 0o777,
            permissions: permissions(&own),
            owner: names.user(own.uid()),
            group: names.group(own.gid()),
            modified_time: Timestamp::new(seconds, nanos).unwrap_or_default(),
            symlink_target: symlink_target.map(|target| target.to_string_lossy().into()),
            is_symlink: own.is_symlink(),
            metadata: Labels::read(path),
        })
    }
}

/// A path that leads through a file doesn't exist either.
pub fn unreadable(path: &Path, error: std::io::Error) -> Error {
    use std::io::ErrorKind::{NotADirectory, NotFound};
    if matches!(error.kind(), NotFound | NotADirectory) {
        return Error::new(Code::NotFound, format!("path '{}' does not exist", path.display()));
    }
    Error::io(format!("reading '{}'", path.display()), error)
}

pub fn require_directory(path: &Path) -> Result<(), Error> {
    if fs::metadata(path).map_err(|error| unreadable(path, error))?.is_dir() {
        return Ok(());
    }
    Err(Error::invalid(format!("path '{}' is not a directory", path.display())))
}

/// Such as `-rw-r--r--`. The first letter is the one that E2B's server, written in Go, gives.
fn permissions(file: &Metadata) -> String {
    let kind = match file.file_type() {
        kind if kind.is_dir() => 'd',
        kind if kind.is_symlink() => 'L',
        kind if kind.is_fifo() => 'p',
        kind if kind.is_socket() => 'S',
        kind if kind.is_block_device() || kind.is_char_device() => 'D',
        _ => '-',
    };
    let bits = "rwxrwxrwx"
        .chars()
        .enumerate()
        .map(|(index, letter)| if file.mode() & (0o400 >> index) == 0 { '-' } else { letter });
    std::iter::once(kind).chain(bits).collect()
}
