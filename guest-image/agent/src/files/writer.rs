//! Writes files so that a failure, such as a full disk or a lost connection, changes nothing.

use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::os::unix::fs::{PermissionsExt, chown, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use serde::Serialize;
use tempfile::SpooledTempFile;

use super::metadata::Labels;
use super::unfinished::UnfinishedFile;
use crate::error::{Code, Error};
use crate::users::User;

/// Replacement content up to this size waits in memory; more waits in a file with no name.
const SPOOL_BYTES: usize = 256 << 10;

/// Directories that are removed again unless they are kept.
#[must_use]
pub struct NewDirectories(Vec<PathBuf>);

impl NewDirectories {
    /// Creates `path` and what is missing above it, for `owner`.
    pub fn create(path: &Path, owner: &User) -> Result<Self, Error> {
        let missing: Vec<_> = path.ancestors().take_while(|path| !path.is_dir()).collect();
        let mut created = Self(Vec::new());
        for directory in missing.into_iter().rev() {
            let failed = |error| failure(directory, error);
            match fs::create_dir(directory) {
                Ok(()) => {
                    created.0.push(directory.into());
                    chown(directory, Some(owner.uid), Some(owner.gid)).map_err(failed)?;
                }
                // Another request got there first.
                Err(_) if directory.is_dir() => {}
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                    let message =
                        format!("path '{}' exists and is not a directory", directory.display());
                    return Err(Error::invalid(message));
                }
                Err(error) => return Err(failed(error)),
            }
        }
        Ok(created)
    }

    pub fn above(path: &Path, owner: &User) -> Result<Self, Error> {
        Self::create(path.parent().unwrap_or(path), owner)
    }

    pub fn keep(mut self) {
        self.0.clear();
    }
}

impl Drop for NewDirectories {
    fn drop(&mut self) {
        for directory in self.0.iter().rev() {
            // This fails, as it should, if somebody has put a file in the directory.
            let _ = fs::remove_dir(directory);
        }
    }
}

/// Describes a written file in the replies of the HTTP routes.
#[derive(Debug, Serialize)]
pub struct Written {
    name: String,
    r#type: &'static str,
    path: String,
    #[serde(skip_serializing_if = "Labels::is_empty")]
    metadata: Labels,
}

/// Writes one file to `path`. Every method blocks.
///
/// A new file is written in place, and removed if the writer is dropped unfinished. An existing
/// one is touched only once all of its new content has arrived and room for it is reserved. It is
/// then overwritten, not replaced, so that its links, its mode and whoever watches it stay.
/// Only a program that is running is replaced, since the kernel lets nobody write to it.
///
/// Of several writers to one path at a time, the file gets the whole content of one.
pub struct Writer {
    path: PathBuf,
    owner: User,
    target: Target,
}

enum Target {
    New { file: UnfinishedFile, parents: NewDirectories },
    Existing { content: SpooledTempFile },
}

impl Writer {
    pub fn open(path: PathBuf, owner: User) -> Result<Self, Error> {
        let refuse = |what| Err(Error::invalid(format!("path '{}' is {what}", path.display())));
        let existing = || Target::Existing { content: SpooledTempFile::new_in(SPOOL_BYTES, "/") };
        let target = match fs::metadata(&path) {
            Ok(found) if found.is_dir() => return refuse("a directory"),
            Ok(found) if !found.is_file() => return refuse("not a regular file"),
            Ok(_) => existing(),
            Err(_) => {
                let parents = NewDirectories::above(&path, &owner)?;
                match UnfinishedFile::create(&path, &owner)
                    .map_err(|error| failure(&path, error))?
                {
                    Some(file) => Target::New { file, parents },
                    None => existing(),
                }
            }
        };
        Ok(Self { path, owner, target })
    }

    pub fn append(&mut self, mut source: impl io::Read) -> Result<(), Error> {
        let mut copy = |sink: &mut dyn Write| {
            let mut sink = io::BufWriter::with_capacity(SPOOL_BYTES, sink);
            io::copy(&mut source, &mut sink).and_then(|_| sink.flush())
        };
        match &mut self.target {
            Target::New { file, .. } => file.write_with(|mut file| copy(&mut file)),
            Target::Existing { content } => copy(content),
        }
        .map_err(|error| failure(&self.path, error))
    }

    pub fn finish(self, labels: &Labels) -> Result<Written, Error> {
        let failed = |error| failure(&self.path, error);
        let label = || Ok(labels.write(&self.path)?);
        match self.target {
            Target::New { file, parents } => {
                file.finish(label).map_err(failed)?;
                parents.keep();
            }
            Target::Existing { mut content } => {
                let write = || overwrite(&self.path, &mut content, &self.owner);
                match UnfinishedFile::supersede(&self.path, write) {
                    // The upload that had begun the file has failed since, and has removed it.
                    Err(error)
                        if error.kind() == io::ErrorKind::NotFound && !self.path.exists() =>
                    {
                        let mut again = Self::open(self.path.clone(), self.owner)?;
                        content.rewind().map_err(failed)?;
                        return again.append(content).and_then(|()| again.finish(labels));
                    }
                    written => written.and_then(|()| label()).map_err(failed)?,
                }
            }
        }
        Ok(Written {
            name: self.path.file_name().unwrap_or_default().to_string_lossy().into(),
            r#type: "file",
            path: self.path.to_string_lossy().into(),
            metadata: labels.clone(),
        })
    }
}

fn overwrite(path: &Path, content: &mut SpooledTempFile, owner: &User) -> io::Result<()> {
    let length = content.stream_position()?;
    let mut file = match File::options().write(true).open(path) {
        Err(error) if error.kind() == io::ErrorKind::ExecutableFileBusy => {
            return replace(&path.canonicalize()?, content, owner);
        }
        opened => opened?,
    };
    let old_length = file.metadata()?.len();
    match fallocate(&file, FallocateFlags::KEEP_SIZE, 0, length.max(1)) {
        Ok(()) => fchown(&file, Some(owner.uid), Some(owner.gid))?,
        // A setting in /proc or /sys: it needs no room, and keeps its owner.
        Err(Errno::OPNOTSUPP) => {}
        Err(error) => {
            // Gives back whatever part was reserved.
            file.set_len(old_length)?;
            return Err(error.into());
        }
    }
    content.rewind()?;
    io::copy(&mut io::BufReader::with_capacity(SPOOL_BYTES, content), &mut file)?;
    if old_length > length {
        file.set_len(length)?;
    }
    Ok(())
}

/// Puts a new file in the place of a program that is running, which keeps its old code.
fn replace(path: &Path, content: &mut SpooledTempFile, owner: &User) -> io::Result<()> {
    let beside = path.parent().unwrap_or(path);
    let mut new = tempfile::Builder::new().prefix(".sandboxd-").tempfile_in(beside)?;
    content.rewind()?;
    io::copy(&mut io::BufReader::with_capacity(SPOOL_BYTES, content), &mut new)?;
    fchown(&new, Some(owner.uid), Some(owner.gid))?;
    // Without the set-id bits, which a write and a change of owner also clear.
    let mode = fs::metadata(path)?.permissions().mode() & 0o777;
    new.as_file().set_permissions(fs::Permissions::from_mode(mode))?;
    new.into_temp_path().persist(path).map_err(|failed| failed.error)
}

fn failure(path: &Path, error: io::Error) -> Error {
    let mut error = Error::io(format!("writing '{}'", path.display()), error);
    if error.code == Code::DiskFull {
        error.message = format!("the sandbox's disk is full: {}", error.message);
    }
    error
}
