//! The daemon as a client of a volume's server. It finds files by the paths that users give.

use std::collections::VecDeque;
use std::os::fd::AsFd;

use anyhow::{Context, anyhow};
use rustix::io::Errno;
use sandboxd_common::{Error, Result};
use sandboxd_store::{VolumeRecord, random_hex};
use sandboxd_volume_server::Order;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use volume_protocol::{
    Answer, Attr, Entry, File, MAX_FRAME_BYTES, Ownership, Reply, Request, decode, encode,
};

use crate::servers::Source;
use crate::state::Volumes;

const MAX_PATH_BYTES: usize = 4095;
const MAX_SYMLINKS: u32 = 40;
const MAX_STEPS: u32 = 4096;

/// The names on the way from the volume's top to a file.
pub type Names = Vec<Vec<u8>>;

#[derive(Debug)]
pub struct Client {
    stream: UnixStream,
    /// What the user has asked for, which errors name.
    pub path: String,
}

/// A file, by a path with no symlink on it.
#[derive(Clone, Debug)]
pub struct Located {
    pub names: Names,
    pub attr: Attr,
}

impl Located {
    pub fn file(&self) -> File {
        File::Path { path: self.names.join(&b'/').into(), id: Some(self.attr.id) }
    }

    pub fn entry(&self, name: &[u8]) -> Entry {
        Entry { folder: self.file(), name: name.to_vec().into() }
    }

    pub fn child(&self, name: &[u8], attr: Attr) -> Self {
        Self { names: [&self.names[..], &[name.into()]].concat(), attr }
    }
}

/// `..` is taken by the letter, and can't lead above the top.
pub fn parse(path: &str) -> Result<Names> {
    if path.is_empty() || path.len() > MAX_PATH_BYTES || path.contains('\0') {
        return Err(Error::Invalid(format!("a path has 1 to {MAX_PATH_BYTES} bytes, and no NUL")));
    }
    let mut names = Names::new();
    for name in path.split('/') {
        match name {
            "" | "." => {}
            ".." => drop(names.pop().ok_or_else(|| leads_out(path))?),
            _ => names.push(name.into()),
        }
    }
    Ok(names)
}

fn leads_out(path: &str) -> Error {
    Error::Invalid(format!("the path {path:?} leads out of the volume"))
}

impl Client {
    pub async fn connect(volumes: &Volumes, volume: &VolumeRecord, path: &str) -> Result<Self> {
        volumes.folders()?;
        let (mut stream, theirs) = UnixStream::pair().context("making a socket")?;
        let order = Order::Serve { name: random_hex::<16>(), is_writable: !volume.is_frozen };
        let source = Source::Volume(volume.id.clone());
        volumes.servers.order(&source, &order, &[theirs.as_fd()]).await?;
        drop(theirs);
        stream.read_u8().await.map_err(broken)?;
        Ok(Self { stream, path: path.into() })
    }

    pub async fn call(&mut self, request: Request) -> Result<Answer> {
        self.stream.write_all(&encode(&request)).await.map_err(broken)?;
        let length = self.stream.read_u32_le().await.map_err(broken)?;
        if length > MAX_FRAME_BYTES {
            return Err(unexpected());
        }
        let mut body = vec![0; length as usize];
        self.stream.read_exact(&mut body).await.map_err(broken)?;
        let reply: Reply = decode(&body).map_err(|_| unexpected())?;
        reply.answer.map_err(|code| self.explain(code))
    }

    pub async fn attr(&mut self, request: Request) -> Result<Attr> {
        let Answer::Attr(attr) = self.call(request).await? else { return Err(unexpected()) };
        Ok(attr)
    }

    pub async fn data(&mut self, request: Request) -> Result<Vec<u8>> {
        let Answer::Data(data) = self.call(request).await? else { return Err(unexpected()) };
        Ok(data.into_vec())
    }

    /// Follows the symlinks that stay within the volume. One at the end is followed only if asked.
    pub async fn locate(&mut self, names: &[Vec<u8>], follows_last: bool) -> Result<Located> {
        let (mut pending, mut names) = (VecDeque::from(names.to_vec()), Names::new());
        let mut symlinks = 0;
        for _ in 0..MAX_STEPS {
            let file = File::Path { path: names.join(&b'/').into(), id: None };
            let attr = self.attr(Request::Stat(file.clone())).await?;
            if attr.is(Ownership::SYMLINK) && (follows_last || !pending.is_empty()) {
                let target = self.data(Request::ReadLink(file)).await?;
                symlinks += 1;
                if target.starts_with(b"/") {
                    return Err(leads_out(&self.path));
                } else if symlinks > MAX_SYMLINKS {
                    break;
                }
                target.rsplit(|&byte| byte == b'/').for_each(|it| pending.push_front(it.into()));
                names.pop();
                continue;
            }
            match pending.pop_front().as_deref() {
                None => return Ok(Located { names, attr }),
                Some(b"" | b".") => {}
                Some(b"..") => drop(names.pop().ok_or_else(|| leads_out(&self.path))?),
                Some(name) => names.push(name.into()),
            }
        }
        Err(self.explain(Errno::LOOP.raw_os_error()))
    }

    fn explain(&self, code: i32) -> Error {
        let (path, error) = (&self.path, std::io::Error::from_raw_os_error(code));
        match Errno::from_io_error(&error) {
            Some(Errno::NOENT | Errno::NOTDIR | Errno::STALE) => {
                Error::NotFound(format!("the volume has no {path:?}"))
            }
            Some(Errno::EXIST) => Error::Conflict(format!("{path:?} exists")),
            Some(Errno::ISDIR) => Error::Conflict(format!("{path:?} is a folder")),
            Some(Errno::ROFS) => Error::Conflict("the volume is frozen".into()),
            Some(Errno::DQUOT) => Error::DiskFull(
                "the team has no storage left for this (limits.storage_mib_per_team)".into(),
            ),
            Some(Errno::NAMETOOLONG | Errno::LOOP | Errno::FBIG) => {
                Error::Invalid(format!("{path:?}: {error}"))
            }
            _ => anyhow::Error::new(error).context(format!("using {path:?}")).into(),
        }
    }
}

fn broken(error: std::io::Error) -> Error {
    Error::Unavailable(format!("the volume's server has ended ({error}); try again"))
}

pub fn unexpected() -> Error {
    anyhow!("the volume's server has sent a malformed reply").into()
}
