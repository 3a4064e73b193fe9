//! Watches a directory with inotify.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use tokio::io::unix::AsyncFd;
use walkdir::WalkDir;

use super::entry::{Entry, require_directory};
use crate::error::{Code, Error, blocking};
use crate::users::{Names, User};

/// How many events may wait for a client. Past that the watch fails, and says so.
const MAX_WAITING: usize = 16_384;
/// The `statfs` magic numbers of NFS, CIFS, SMB, SMB2 and FUSE.
const NETWORK_FILE_SYSTEMS: [i64; 5] = [0x6969, 0xFF53_4D42, 0x517B, 0xFE53_4D42, 0x6573_5546];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WatchRequest {
    path: String,
    recursive: bool,
    #[serde(alias = "include_entry")]
    include_entry: bool,
    #[serde(alias = "allow_network_mounts")]
    allow_network_mounts: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
enum Kind {
    #[serde(rename = "EVENT_TYPE_CREATE")]
    Create,
    #[serde(rename = "EVENT_TYPE_WRITE")]
    Write,
    #[serde(rename = "EVENT_TYPE_REMOVE")]
    Remove,
    #[serde(rename = "EVENT_TYPE_RENAME")]
    Rename,
    #[serde(rename = "EVENT_TYPE_CHMOD")]
    Chmod,
}

const KINDS: [(ReadFlags, Kind); 6] = [
    (ReadFlags::CREATE, Kind::Create),
    (ReadFlags::MOVED_TO, Kind::Create),
    (ReadFlags::MODIFY, Kind::Write),
    (ReadFlags::DELETE, Kind::Remove),
    (ReadFlags::MOVED_FROM, Kind::Rename),
    (ReadFlags::ATTRIB, Kind::Chmod),
];

#[derive(Debug, Serialize)]
pub struct Event {
    name: String,
    r#type: Kind,
    #[serde(skip_serializing_if = "Option::is_none")]
    entry: Option<Entry>,
}

pub struct Watch {
    inotify: AsyncFd<OwnedFd>,
    root: PathBuf,
    recursive: bool,
    include_entry: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Each watched directory, relative to the root.
    directories: HashMap<i32, PathBuf>,
    waiting: Vec<(PathBuf, Kind)>,
    failure: Option<Error>,
}

impl Watch {
    pub fn open(user: &User, request: &WatchRequest) -> Result<Self, Error> {
        let root = user.resolve(&request.path);
        require_directory(&root)?;
        let is_remote =
            rustix::fs::statfs(&root).is_ok_and(|fs| NETWORK_FILE_SYSTEMS.contains(&fs.f_type));
        if is_remote && !request.allow_network_mounts {
            return Err(Error::invalid(format!(
                "'{}' is on a network mount, which misses events; allow network mounts to watch it",
                root.display()
            )));
        }
        let inotify = inotify::init(CreateFlags::CLOEXEC)
            .map_err(std::io::Error::from)
            .and_then(crate::reactor::register)
            .map_err(|error| Error::io("creating a watch", error))?;
        let watch = Self {
            inotify,
            root,
            recursive: request.recursive,
            include_entry: request.include_entry,
            state: Mutex::default(),
        };
        watch.follow(&mut watch.state.lock(), Path::new(""), false)?;
        Ok(watch)
    }

    /// Waits until there may be something to `take`.
    pub async fn changed(&self) {
        if self.state.try_lock().is_some_and(|state| state.failure.is_some()) {
            return;
        }
        if let Ok(mut ready) = self.inotify.readable().await {
            ready.clear_ready();
        }
    }

    /// Moves the kernel's events to our queue, and follows new directories. False once the watch
    /// has failed.
    pub async fn collect(self: &Arc<Self>) -> bool {
        let watch = self.clone();
        let collected = blocking(move || Ok(watch.collect_into(&mut watch.state.lock())));
        collected.await.unwrap_or(false)
    }

    /// Every event up to now. A failure is reported after the events that came before it.
    pub async fn take(self: &Arc<Self>) -> Result<Vec<Event>, Error> {
        let watch = self.clone();
        blocking(move || {
            let mut state = watch.state.lock();
            watch.collect_into(&mut state);
            if let (Some(failure), true) = (&state.failure, state.waiting.is_empty()) {
                return Err(failure.clone());
            }
            let names = watch.include_entry.then(Names::load);
            let events = std::mem::take(&mut state.waiting).into_iter().map(|(name, kind)| {
                // After a removal, whatever has that name is another file.
                let names = names.as_ref().filter(|_| !matches!(kind, Kind::Remove | Kind::Rename));
                Event {
                    entry: names.and_then(|names| Entry::of(&watch.root.join(&name), names).ok()),
                    name: name.to_string_lossy().into(),
                    r#type: kind,
                }
            });
            Ok(events.collect())
        })
        .await
    }

    fn collect_into(&self, state: &mut State) -> bool {
        if state.failure.is_none() {
            state.failure = self.read_events(state).err();
        }
        state.failure.is_none()
    }

    fn read_events(&self, state: &mut State) -> Result<(), Error> {
        let mut buffer = [MaybeUninit::uninit(); 8192];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        loop {
            let event = match reader.next() {
                Ok(event) => event,
                Err(Errno::AGAIN) => return Ok(()),
                Err(error) => return Err(Error::io("reading events", error)),
            };
            let flags = event.events();
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                return Err(overflow());
            }
            if flags.contains(ReadFlags::IGNORED) {
                if state.directories.remove(&event.wd()).is_some_and(|gone| gone == Path::new("")) {
                    state.push(".".into(), Kind::Remove)?;
                }
                continue;
            }
            // An event with no name is about a directory itself, and its parent reports that too.
            let (Some(directory), Some(name)) =
                (state.directories.get(&event.wd()), event.file_name())
            else {
                continue;
            };
            let name = directory.join(OsStr::from_bytes(name.to_bytes()));
            let Some(&(_, kind)) = KINDS.iter().find(|(flag, _)| flags.contains(*flag)) else {
                continue;
            };
            state.push(name.clone(), kind)?;
            match kind {
                _ if !(self.recursive && flags.contains(ReadFlags::ISDIR)) => {}
                Kind::Create => self.follow(state, &name, flags.contains(ReadFlags::CREATE))?,
                Kind::Rename => self.leave(state, &name),
                _ => {}
            }
        }
    }

    /// Watches `top`, and if recursive all below it. A new directory may have been filled before
    /// we saw it, so with `announce` what is in it counts as created.
    fn follow(&self, state: &mut State, top: &Path, announce: bool) -> Result<(), Error> {
        let flags = KINDS.iter().fold(WatchFlags::ONLYDIR, |flags, (flag, _)| {
            flags | WatchFlags::from_bits_retain(flag.bits())
        });
        let mut pending = vec![top.to_owned()];
        while let Some(directory) = pending.pop() {
            let path = self.root.join(&directory);
            // The watch comes before the listing, so that no file falls between the two.
            match inotify::add_watch(&self.inotify, &path, flags) {
                Ok(id) => drop(state.directories.insert(id, directory.clone())),
                Err(Errno::NOENT | Errno::NOTDIR) => continue,
                Err(Errno::NOSPC) => {
                    let message =
                        "too many directories are watched; raise fs.inotify.max_user_watches";
                    return Err(Error::new(Code::ResourceExhausted, message));
                }
                Err(error) => {
                    return Err(Error::io(format!("watching '{}'", path.display()), error));
                }
            }
            if !self.recursive {
                break;
            }
            for child in WalkDir::new(path).min_depth(1).max_depth(1).into_iter().flatten() {
                let name = directory.join(child.file_name());
                if announce {
                    state.push(name.clone(), Kind::Create)?;
                    if child.metadata().is_ok_and(|file| file.is_file() && file.len() > 0) {
                        state.push(name.clone(), Kind::Write)?;
                    }
                }
                if child.file_type().is_dir() {
                    pending.push(name);
                }
            }
        }
        Ok(())
    }

    fn leave(&self, state: &mut State, top: &Path) {
        for (id, _) in state.directories.extract_if(|_, directory| directory.starts_with(top)) {
            // It is gone already if the directory was deleted since.
            let _ = inotify::remove_watch(&self.inotify, id);
        }
    }
}

impl State {
    fn push(&mut self, name: PathBuf, kind: Kind) -> Result<(), Error> {
        // The kernel merges these only while they are unread, and we read at once.
        if kind == Kind::Write
            && self.waiting.last().is_some_and(|last| last.0 == name && last.1 == kind)
        {
            return Ok(());
        }
        if self.waiting.len() == MAX_WAITING {
            return Err(overflow());
        }
        self.waiting.push((name, kind));
        Ok(())
    }
}

fn overflow() -> Error {
    let message = format!("over {MAX_WAITING} events went unread, and some were lost; watch anew");
    Error::new(Code::ResourceExhausted, message)
}
