//! The content API: what a user can do to a volume's files with no sandbox.

mod client;

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt, stream};
use jiff::Timestamp;
use sandboxd_api::{NewVolumeEntry, VolumeEntry, VolumeEntryChanges, VolumeEntryType};
use sandboxd_common::{Error, Result};
use sandboxd_store::VolumeRecord;
use volume_protocol::{Answer, Attr, Changes, File, Ownership, Request, Time};

use self::client::{Client, Located, Names, parse, unexpected};
use crate::state::Volumes;

const CHUNK_BYTES: u32 = 256 << 10;
/// The daemon holds a listing whole.
const MAX_LISTED: usize = 50_000;
const MAX_LISTED_BYTES: usize = 16 << 20;
const HANDLE: u64 = 0;

/// One path in one volume.
#[derive(Debug)]
pub struct Content<'a> {
    volumes: &'a Volumes,
    volume: VolumeRecord,
    client: Client,
    names: Names,
}

impl<'a> Content<'a> {
    pub async fn at(volumes: &'a Volumes, volume: VolumeRecord, path: &str) -> Result<Self> {
        let (names, client) = (parse(path)?, Client::connect(volumes, &volume, path).await?);
        Ok(Self { volumes, volume, client, names })
    }

    pub async fn stat(mut self) -> Result<VolumeEntry> {
        let found = self.client.locate(&self.names, false).await?;
        describe(&mut self.client, &self.names, &found).await
    }

    /// Sorted by path.
    pub async fn list(mut self, depth: u32) -> Result<Vec<VolumeEntry>> {
        let top = self.client.locate(&self.names, true).await?;
        if !top.attr.is(Ownership::FOLDER) || depth == 0 {
            let path = &self.client.path;
            return Err(Error::Invalid(format!("{path:?} must be a folder, and depth at least 1")));
        }
        let (mut all, mut bytes, top_depth) = (Vec::new(), 0, top.names.len());
        let mut pending = vec![(top, 0)];
        while let Some((folder, offset)) = pending.pop() {
            let (entries, is_last) =
                match self.client.call(Request::List { folder: folder.file(), offset }).await {
                    Ok(Answer::Listing { entries, is_last }) => (entries, is_last),
                    Ok(_) => return Err(unexpected()),
                    Err(Error::NotFound(_)) => continue,
                    Err(error) => return Err(error),
                };
            pending
                .extend(entries.last().filter(|_| !is_last).map(|it| (folder.clone(), it.offset)));
            for listed in entries.iter().filter(|it| !matches!(&it.name[..], b"." | b"..")) {
                let found = folder.child(&listed.name, listed.attr);
                let below = &found.names[top_depth..];
                let entry =
                    describe(&mut self.client, &[&self.names, below].concat(), &found).await?;
                bytes += entry.path.len() + entry.target.as_ref().map_or(0, String::len);
                bytes += found.names.len() * size_of::<Vec<u8>>();
                all.push(entry);
                if all.len() > MAX_LISTED || bytes > MAX_LISTED_BYTES {
                    return Err(Error::TooLarge(format!(
                        "a listing may have {MAX_LISTED} entries, and {} MiB of paths; list less \
                         deeply, or in a sandbox",
                        MAX_LISTED_BYTES >> 20
                    )));
                }
                if found.attr.is(Ownership::FOLDER) && below.len() < depth as usize {
                    pending.push((found, 0));
                }
            }
        }
        all.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        Ok(all)
    }

    /// Returns the file's size and that many bytes. The stream fails if the file shrinks meanwhile.
    pub async fn read(mut self) -> Result<(u64, impl Stream<Item = Result<Bytes>> + use<>)> {
        let found = self.client.locate(&self.names, true).await?;
        if !found.attr.is(Ownership::REGULAR) {
            return Err(Error::Invalid(format!("{:?} is no regular file", self.client.path)));
        }
        let open = Request::Open { file: found.file(), handle: HANDLE, writes: false };
        let total = match self.client.attr(open).await {
            // It has just been replaced. A second attempt is sure to get what its lookup finds.
            Err(Error::NotFound(_)) => self.open_again(&found).await?.size,
            opened => opened?.size,
        };
        let next = move |(mut client, offset): (Client, u64)| async move {
            let size = (total - offset).try_into().unwrap_or(u32::MAX).min(CHUNK_BYTES);
            if size == 0 {
                return Ok(None);
            }
            match client.data(Request::Read { handle: HANDLE, offset, size }).await? {
                data if data.len() != size as usize => Err(Error::Conflict("it has shrunk".into())),
                data => Ok(Some((data.into(), (client, offset + u64::from(size))))),
            }
        };
        Ok((total, stream::try_unfold((self.client, 0), next)))
    }

    async fn open_again(&mut self, old: &Located) -> Result<Attr> {
        let (name, parents) = old.names.split_last().ok_or_else(unexpected)?;
        let folder = self.client.locate(parents, true).await?;
        let new = folder.child(name, self.client.attr(Request::Lookup(folder.entry(name))).await?);
        self.client.attr(Request::Open { file: new.file(), handle: HANDLE, writes: false }).await
    }

    /// The file appears whole or not at all, and is on the disk when this returns.
    pub async fn write(
        mut self,
        asked: &NewVolumeEntry,
        mut chunks: impl Stream<Item = Result<Bytes>> + Unpin,
    ) -> Result<VolumeEntry> {
        let (replaces, (folder, name)) = (asked.force == Some(true), self.parent(asked).await?);
        let usual = match self.existing(&folder, &name).await? {
            Some(old) if old.is(Ownership::FOLDER) || !replaces => return Err(self.exists(&old)),
            Some(old) if old.is(Ownership::REGULAR) => old.ownership,
            _ => Ownership::of_mode(Ownership::REGULAR | 0o644),
        };
        let ownership = with_options(usual, asked)?;
        self.client.attr(Request::Stage { ownership, handle: HANDLE }).await?;
        let (mut data, mut is_complete) = (Vec::new(), false);
        while !is_complete || !data.is_empty() {
            if data.len() < CHUNK_BYTES as usize && !is_complete {
                let chunk = chunks.try_next().await?;
                is_complete = chunk.map(|chunk| data.extend_from_slice(&chunk)).is_none();
                continue;
            }
            let rest = data.split_off(data.len().min(CHUNK_BYTES as usize));
            let data = std::mem::replace(&mut data, rest).into();
            self.client.attr(Request::Write { handle: HANDLE, offset: None, data }).await?;
        }
        self.client.call(Request::Sync(File::Handle(HANDLE))).await?;
        if self.volumes.find(&self.volume.team, &self.volume.id).await?.is_frozen {
            return Err(Error::Conflict("the volume has been frozen meanwhile".into()));
        }
        let publish = Request::Publish { handle: HANDLE, entry: folder.entry(&name), replaces };
        let attr = self.client.attr(publish).await?;
        self.client.call(Request::Sync(folder.file())).await?;
        describe(&mut self.client, &self.names, &folder.child(&name, attr)).await
    }

    pub async fn make_folder(mut self, asked: &NewVolumeEntry) -> Result<VolumeEntry> {
        let ownership = with_options(Ownership::of_mode(Ownership::FOLDER | 0o755), asked)?;
        let made = match asked.force == Some(true) {
            true => self.make_folders(&self.names.clone(), ownership).await?,
            false => {
                let (folder, name) = self.parent(asked).await?;
                self.add_folder(&folder, &name, ownership).await?
            }
        };
        describe(&mut self.client, &self.names, &made).await
    }

    pub async fn change(mut self, changes: VolumeEntryChanges) -> Result<VolumeEntry> {
        let (VolumeEntryChanges { uid, gid, mode }, client) = (changes, &mut self.client);
        let found = client.locate(&self.names, true).await?;
        check_options(uid, gid, mode)?;
        let changes = Changes { uid, gid, permissions: mode, ..Changes::default() };
        let attr = client.attr(Request::Change(found.file(), changes)).await?;
        describe(client, &self.names, &Located { attr, ..found }).await
    }

    /// A folder goes with all that is in it.
    pub async fn remove(mut self) -> Result<()> {
        let (folder, name) = self.parent(&NewVolumeEntry::default()).await?;
        self.client.call(Request::RemoveTree(folder.entry(&name))).await?;
        self.client.call(Request::Sync(folder.file())).await.map(drop)
    }

    /// The folder that the path ends in, and its last name.
    async fn parent(&mut self, asked: &NewVolumeEntry) -> Result<(Located, Vec<u8>)> {
        let mut names = self.names.clone();
        let top = || Error::Invalid("the path must name something below the volume's top".into());
        let name = names.pop().ok_or_else(top)?;
        let folder = if asked.force == Some(true) {
            let ownership = with_options(Ownership::of_mode(Ownership::FOLDER), asked)?;
            let ownership = Ownership { mode: Ownership::FOLDER | 0o755, ..ownership };
            self.make_folders(&names, ownership).await?
        } else {
            self.client.locate(&names, true).await?
        };
        Ok((folder, name))
    }

    async fn make_folders(&mut self, names: &[Vec<u8>], ownership: Ownership) -> Result<Located> {
        let mut folder = self.client.locate(&[], true).await?;
        for name in names {
            let existing = match self.existing(&folder, name).await? {
                Some(attr) => attr,
                None => match self.add_folder(&folder, name, ownership).await {
                    // Another upload may have just made it.
                    Err(error) => self.existing(&folder, name).await?.ok_or(error)?,
                    Ok(made) => made.attr,
                },
            };
            folder = folder.child(name, existing);
            if existing.is(Ownership::SYMLINK) {
                folder = self.client.locate(&folder.names, true).await?;
            }
            if !folder.attr.is(Ownership::FOLDER) {
                let name = String::from_utf8_lossy(name);
                return Err(Error::Conflict(format!("{name:?} exists, and is no folder")));
            }
        }
        Ok(folder)
    }

    async fn add_folder(
        &mut self,
        parent: &Located,
        name: &[u8],
        ownership: Ownership,
    ) -> Result<Located> {
        let (entry, target) = (parent.entry(name), Default::default());
        let attr =
            self.client.attr(Request::Make { entry, ownership, target, handle: None }).await?;
        self.client.call(Request::Sync(parent.file())).await?;
        Ok(parent.child(name, attr))
    }

    async fn existing(&mut self, folder: &Located, name: &[u8]) -> Result<Option<Attr>> {
        match self.client.attr(Request::Lookup(folder.entry(name))).await {
            Err(Error::NotFound(_)) => Ok(None),
            other => other.map(Some),
        }
    }

    fn exists(&self, old: &Attr) -> Error {
        let what =
            if old.is(Ownership::FOLDER) { "is a folder" } else { "exists; force replaces it" };
        Error::Conflict(format!("{:?} {what}", self.client.path))
    }
}

fn with_options(usual: Ownership, asked: &NewVolumeEntry) -> Result<Ownership> {
    check_options(asked.uid, asked.gid, asked.mode)?;
    let mode = asked.mode.map_or(usual.mode, |mode| usual.mode & Ownership::TYPE | mode);
    let (uid, gid) = (asked.uid.unwrap_or(usual.uid), asked.gid.unwrap_or(usual.gid));
    Ok(Ownership { uid, gid, mode, ..usual })
}

fn check_options(uid: Option<u32>, gid: Option<u32>, mode: Option<u32>) -> Result<()> {
    if mode.is_some_and(|mode| mode > Ownership::PERMISSIONS) {
        return Err(Error::Invalid("mode may be at most 4095, which is 7777 in octal".into()));
    }
    match [uid, gid].contains(&Some(u32::MAX)) {
        true => Err(Error::Invalid(format!("uid and gid must be less than {}", u32::MAX))),
        false => Ok(()),
    }
}

/// `shown` is its path as the user has asked for it.
async fn describe(client: &mut Client, shown: &[Vec<u8>], found: &Located) -> Result<VolumeEntry> {
    let (attr, text) = (found.attr, |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned());
    let kind = match attr.ownership.mode & Ownership::TYPE {
        Ownership::REGULAR => VolumeEntryType::File,
        Ownership::FOLDER => VolumeEntryType::Directory,
        Ownership::SYMLINK => VolumeEntryType::Symlink,
        _ => VolumeEntryType::Unknown,
    };
    let mut target = None;
    if kind == VolumeEntryType::Symlink {
        target = client.data(Request::ReadLink(found.file())).await.ok().map(|it| text(&it));
    }
    Ok(VolumeEntry {
        name: shown.last().map_or("/".into(), |name| text(name)),
        kind,
        path: format!("/{}", text(&shown.join(&b'/'))),
        size: attr.size,
        mode: attr.ownership.mode & Ownership::PERMISSIONS,
        uid: attr.ownership.uid,
        gid: attr.ownership.gid,
        atime: timestamp(attr.accessed),
        mtime: timestamp(attr.modified),
        ctime: timestamp(attr.changed),
        target,
    })
}

/// A guest can set times that no client could parse.
fn timestamp(Time { seconds, nanos }: Time) -> Timestamp {
    const YEARS_1_TO_9998: std::ops::Range<i64> = -62_135_596_800..253_370_764_800;
    let time = Timestamp::new(seconds, nanos.cast_signed()).ok();
    time.filter(|_| YEARS_1_TO_9998.contains(&seconds)).unwrap_or_default()
}
