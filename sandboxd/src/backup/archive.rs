//! Compressed archives that keep holes, hard links, owners and extended attributes. GNU tar does the
//! work, and zstd's checksum finds damage.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};

/// The quickest, since most of a backup is memory and files that are packed already.
const COMPRESSION_LEVEL: i32 = 1;
/// A guest can nest folders without end, but tar can't unpack a path beyond the kernel's limit.
const MAX_PATH_BYTES: usize = 4000;
/// With this status, tar says that a file changed or went as it was read.
const FILES_CHANGED: i32 = 1;
const MAX_ERROR_BYTES: u64 = 4096;

/// Writes all that is in `folder`, but for the paths that match `excluded`, to the new file `archive`.
pub fn pack(folder: &Path, excluded: &[&str], archive: &Path) -> Result<()> {
    let pack = || {
        let file = File::options().write(true).create_new(true).mode(0o600).open(archive)?;
        let mut encoder = zstd::Encoder::new(file, COMPRESSION_LEVEL)?;
        encoder.include_checksum(true)?;
        let mut command = tar(folder)?;
        command.args([
            "--create",
            "--sparse",
            "--atime-preserve=system",
            "--warning=none",
            "--anchored",
        ]);
        let too_long = "?".repeat(MAX_PATH_BYTES) + "*";
        command.args(excluded.iter().chain([&&*too_long]).map(|it| format!("--exclude={it}")));
        command.arg(".").stdout(Stdio::piped());
        run(command, &[0, FILES_CHANGED], |tar| {
            io::copy(&mut tar.stdout.take().expect("it is piped"), &mut encoder)
        })?;
        anyhow::Ok(encoder.finish()?.sync_all()?)
    };
    pack().with_context(|| format!("writing {}", archive.display()))
}

pub fn unpack(archive: &Path, folder: &Path) -> Result<()> {
    let unpack = || {
        let mut decoder = zstd::Decoder::new(File::open(archive)?)?;
        let mut command = tar(folder)?;
        command
            .args(["--extract", "--ignore-zeros", "--warning=no-timestamp"])
            .stdin(Stdio::piped());
        let said = run(command, &[0], |tar| {
            io::copy(&mut decoder, &mut tar.stdin.take().expect("it is piped"))
        })?;
        // It only warns of an extended attribute that it can't set.
        ensure!(said.is_empty(), "tar said: {said}");
        Ok(())
    };
    unpack().with_context(|| format!("unpacking {}", archive.display()))
}

fn tar(folder: &Path) -> Result<Command> {
    let mut command = pmem_base::tool::command("tar")?;
    command.args([
        "--file=-",
        "--format=posix",
        "--numeric-owner",
        "--xattrs",
        "--xattrs-include=user.*",
    ]);
    // So that a pattern counts bytes.
    command.env("LC_ALL", "C").arg("--directory").arg(folder);
    Ok(command)
}

/// Returns the start of what tar has said.
fn run(
    mut command: Command,
    good_statuses: &[i32],
    copy: impl FnOnce(&mut Child) -> io::Result<u64>,
) -> Result<String> {
    let mut errors = tempfile::tempfile()?;
    let mut tar = command.stderr(errors.try_clone()?).spawn().context("starting tar")?;
    let (copied, status) = (copy(&mut tar), tar.wait()?);
    let is_good = status.code().is_some_and(|code| good_statuses.contains(&code));
    // A broken pipe only follows from tar's own failure.
    if is_good || copied.as_ref().is_err_and(|it| it.kind() != io::ErrorKind::BrokenPipe) {
        copied?;
    }
    let mut said = Vec::new();
    errors.rewind()?;
    errors.take(MAX_ERROR_BYTES).read_to_end(&mut said)?;
    let said = String::from_utf8_lossy(&said).trim().to_owned();
    ensure!(is_good, "tar failed ({status}): {said}");
    Ok(said)
}
