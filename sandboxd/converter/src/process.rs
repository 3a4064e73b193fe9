//! The processes' side: each gives up root before it reads a byte.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_bind, mount_change};
use rustix::process::{Resource, chdir, chroot};
use sandboxd_jail::{close_from, confine_converter, limit, unshare_mounts};
use sandboxd_oci::Digest;
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};
use tar::{Archive, EntryType};

use crate::rewrite::{TOO_LARGE, checked_name, rewrite};
use crate::{Kind, Limits};

/// The hidden command of our binary that calls [`run_converter`].
pub const CONVERT_COMMAND: &str = "convert";
const MAX_HEAP_BYTES: u64 = 1 << 30;
const MAX_CPU_SECONDS: u64 = 3600;
const BUFFER_BYTES: usize = 256 << 10;
/// For an image's superblock and its last block.
const SLACK_BYTES: u64 = 1 << 20;
const LIBRARIES: &str = "/usr/lib/x86_64-linux-gnu";

#[derive(Serialize, Deserialize)]
pub(crate) struct Request {
    pub job: Job,
    pub root: PathBuf,
    pub uid: u32,
    pub room: Limits,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Job {
    /// Writes a plain, checked tar to stdout.
    Rewrite(Kind),
    /// Becomes `mkfs.erofs`, and reads that.
    Pack { kind: Kind, image: PathBuf },
    /// Writes files to its root.
    Unpack,
}

/// A reader writes this to stderr.
#[derive(Serialize, Deserialize)]
pub(crate) enum Report {
    Done(Digest),
    OutputClosed,
    Refused(String),
}

/// Call it while the process has only one thread.
pub fn run_converter(request: &str) -> Result<()> {
    let Request { job, root, uid, room } = serde_json::from_str(request)?;
    close_from(3)?;
    // If memory runs out, the kernel ends this before any smaller sandbox.
    fs::write("/proc/self/oom_score_adj", "1000")?;
    if let Job::Pack { image, .. } = &job {
        mount_for_packing(&root, image).context("mounting the image's file")?;
    }
    chroot(&root)
        .and_then(|()| chdir("/"))
        .with_context(|| format!("entering {}", root.display()))?;
    limit(Resource::Data, MAX_HEAP_BYTES)?;
    limit(Resource::Cpu, MAX_CPU_SECONDS)?;
    limit(Resource::Core, 0)?;
    limit(Resource::Fsize, room.bytes.saturating_mul(2).saturating_add(SLACK_BYTES))?;
    confine_converter(uid)?;
    let read = match job {
        Job::Pack { kind, .. } => return Err(pack(kind)).context("starting mkfs.erofs"),
        Job::Rewrite(kind) => {
            let output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
            let output = BufWriter::with_capacity(BUFFER_BYTES, output);
            read(kind == Kind::Layer, room, |tar| rewrite(kind, tar, output, room))
        }
        Job::Unpack => read(true, room, |tar| unpack(tar, room)),
    };
    let is_closed = |it: &io::Error| it.kind() == ErrorKind::BrokenPipe;
    let report = match read {
        Ok(digest) => Report::Done(digest),
        Err(error) if error.downcast_ref().is_some_and(is_closed) => Report::OutputClosed,
        Err(error) => Report::Refused(format!("{:.1000}", format!("{error:#}"))),
    };
    Ok(serde_json::to_writer(io::stderr(), &report)?)
}

fn mount_for_packing(root: &Path, image: &Path) -> Result<()> {
    unshare_mounts()?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    mount_bind(image, root.join("image"))?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    Ok(mount("tmpfs", root.join("tmp"), "tmpfs", flags, c"size=1m,nr_inodes=16")?)
}

fn pack(kind: Kind) -> io::Error {
    let mut mkfs = Command::new(format!("{LIBRARIES}/ld-linux-x86-64.so.2"));
    mkfs.args(["--library-path", LIBRARIES, "/usr/bin/mkfs.erofs", "--quiet", "-b4096"]);
    // A file whose end lies beside its inode would go through each guest's page cache. Unsorted,
    // each file is written once, as it comes.
    mkfs.args(["-Enoinline_data", "--tar=f", "--sort=none"]);
    mkfs.args((kind == Kind::Layer).then_some("--aufs")).arg("/image").exec()
}

fn read(
    may_be_compressed: bool,
    room: Limits,
    consume: impl FnOnce(&mut dyn Read) -> Result<()>,
) -> Result<Digest> {
    let (mut input, mut magic) = (BufReader::with_capacity(BUFFER_BYTES, io::stdin()), Vec::new());
    input.by_ref().take(4).read_to_end(&mut magic)?;
    let input: Box<dyn BufRead> = Box::new(io::Cursor::new(magic.clone()).chain(input));
    // `docker save` states no media types, and registries hold layers whose stated type is wrong.
    let tar: Box<dyn Read> = match magic[..] {
        [0x1f, 0x8b, ..] if may_be_compressed => {
            Box::new(flate2::bufread::MultiGzDecoder::new(input))
        }
        [0x28, 0xb5, 0x2f, 0xfd] if may_be_compressed => {
            Box::new(zstd::Decoder::with_buffer(input)?)
        }
        _ => input,
    };
    // Headers and padding fill no file, so they need a limit of their own.
    let tar = Hashing(tar.take(room.bytes.saturating_mul(2)), Sha256::new());
    let mut tar = BufReader::with_capacity(BUFFER_BYTES, tar);
    let consumed = consume(&mut tar)
        .and_then(|()| io::copy(&mut tar, &mut io::sink()).context("reading the archive's end"));
    let Hashing(rest, hasher) = tar.into_inner();
    ensure!(rest.limit() > 0, TOO_LARGE);
    consumed.map(|_| hasher.into())
}

fn unpack(tar: impl Read, mut room: Limits) -> Result<()> {
    for entry in Archive::new(tar).entries()? {
        let mut entry = entry.context("reading the archive")?;
        let path = checked_name(&entry.path_bytes())?;
        room.take(entry.size() + 4096 * path.iter().count() as u64)?;
        let kind = entry.header().entry_type();
        let (Some(folder), EntryType::Regular | EntryType::Symlink) = (path.parent(), kind) else {
            continue;
        };
        fs::create_dir_all(folder)?;
        match entry.link_name()?.filter(|_| kind == EntryType::Symlink) {
            Some(target) => std::os::unix::fs::symlink(target, &path)?,
            None => drop(io::copy(&mut entry, &mut File::create(&path)?)?),
        }
    }
    Ok(())
}

struct Hashing<R>(R, Sha256);

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.update(&buffer[..count]);
        Ok(count)
    }
}
