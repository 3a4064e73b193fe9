//! The pager's process.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::chown;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use fuser::{Session, SessionACL};
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use rustix::process::{Resource, Rlimit, setrlimit};
use sandboxd_jail::Freezer;
use sandboxd_rdma::Device;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

use super::fs::Fs;
use super::lazy::{Lazy, Progress};
use super::tree::{Content, Image, Node, Tree};
use super::wire::Answer;
use super::{DEVICE_MOUNTS, Entry, FILE_STORE, MOUNT, Request, SOCKET, Traffic};
use crate::bucket::Bucket;
use crate::clock::uptime;
use crate::file_store::FileStore;
use crate::peers::Peers;
use crate::rdma::RdmaSource;
use crate::source::{self, Source};

const WATCH_INTERVAL: Duration = Duration::from_millis(200);
const FILES_AT_ONCE: usize = 8;
/// The buffers of its RDMA connections are pinned.
const MAX_PINNED_BYTES: u64 = 256 << 20;
/// A node that asks for blocks may be a little ahead of this one in opening their file.
const SHOW_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, Serialize, Deserialize)]
pub struct PagerOptions {
    /// The node's `cluster` folder.
    pub(crate) folder: PathBuf,
    pub(crate) slots: PathBuf,
    pub(crate) shared_pool: Option<PathBuf>,
    pub(crate) has_shared_device: bool,
    pub(crate) rdma_device: Option<String>,
}

#[derive(Debug)]
struct Service {
    tree: Arc<Mutex<Tree>>,
    file_store: FileStore,
    /// The sources that need no network.
    shared: Vec<Arc<dyn Source>>,
    rdma: Option<Arc<Device>>,
    links: Mutex<Option<(Peers, Bucket)>>,
    lease_until: Mutex<Option<Duration>>,
    traffic: Arc<Mutex<Traffic>>,
}

/// The pager's entry point. The process must be root, and have one thread.
pub fn run_pager(uid: u32, options: &PagerOptions) -> Result<()> {
    let PagerOptions { folder, slots, shared_pool, has_shared_device, rdma_device } = options;
    sandboxd_jail::close_from(3)?;
    sandboxd_jail::SideCgroup::Pager.enter(slots)?;
    let freezer = Freezer::open(slots)?;
    std::env::set_current_dir(folder)?;
    let device = mount_fuse().context("mounting FUSE, which a cluster's nodes need")?;
    let _ = fs::remove_file(SOCKET);
    let listener = std::os::unix::net::UnixListener::bind(SOCKET)?;
    listener.set_nonblocking(true)?;
    // The folders above these are closed to it.
    let pool = shared_pool.as_ref().map(File::open).transpose()?;
    let mounts = has_shared_device.then(|| File::open(DEVICE_MOUNTS)).transpose()?;
    let paths =
        [&pool, &mounts].map(|it| Some(format!("/proc/self/fd/{}", it.as_ref()?.as_raw_fd())));
    chown(FILE_STORE, Some(uid), Some(uid))?;
    std::env::set_current_dir(FILE_STORE)?;
    if rdma_device.is_some() {
        let most = Some(MAX_PINNED_BYTES);
        setrlimit(Resource::Memlock, Rlimit { current: most, maximum: most })?;
    }
    let readable = Vec::from_iter(paths.iter().flatten().map(String::as_str));
    sandboxd_jail::confine_pager(uid, &readable, rdma_device.is_some())?;
    let rdma = rdma_device.as_deref().and_then(|name| {
        Device::open(name).inspect_err(|it| tracing::error!("the pager uses TCP: {it:#}")).ok()
    });
    let ([pool_path, mounts_path], mut shared) = (paths, Vec::<Arc<dyn Source>>::new());
    shared.extend(mounts_path.map(|path| Arc::new(source::Mounts(path.into())) as _));
    shared.extend(pool_path.map(|path| Arc::new(FileStore(path.into())) as _));

    let tokio = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
    let service = Arc::new(Service {
        tree: Arc::default(),
        file_store: FileStore(".".into()),
        shared,
        rdma,
        links: None.into(),
        lease_until: None.into(),
        traffic: Arc::default(),
    });
    let fs =
        Fs { tree: service.tree.clone(), tokio: tokio.handle().clone(), open: Mutex::default() };
    let session = Session::from_fd(fs, device.into(), SessionACL::All, fuser::Config::default())?;
    let guard = service.clone();
    std::thread::spawn(move || guard.keep_fencing(&freezer));
    tokio.spawn(async move {
        let listener = UnixListener::from_std(listener).expect("it is a new socket");
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(service.clone().answer(stream))),
                Err(_) => tokio::time::sleep(WATCH_INTERVAL).await,
            }
        }
    });
    let ended = session.run();
    tokio.shutdown_background();
    Ok(ended?)
}

fn mount_fuse() -> Result<File> {
    // A pager that died has left its mount.
    let _ = unmount(MOUNT, UnmountFlags::DETACH);
    fs::create_dir_all(MOUNT)?;
    let device = File::options().read(true).write(true).open("/dev/fuse").context("/dev/fuse")?;
    let options =
        format!("fd={},rootmode=40555,user_id=0,group_id=0,allow_other", device.as_raw_fd());
    let flags = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount("sandboxd", MOUNT, "fuse", flags, &*std::ffi::CString::new(options)?)?;
    Ok(device)
}

impl Service {
    fn keep_fencing(&self, freezer: &Freezer) {
        loop {
            std::thread::sleep(WATCH_INTERVAL);
            // Under the lock, so that a daemon that has extended the lease may thaw them.
            let mut until = self.lease_until.lock();
            if until.take_if(|until| *until <= uptime()).is_some()
                && let Err(error) = freezer.set(true)
            {
                tracing::error!("freezing the sandboxes: {error}");
            }
        }
    }

    async fn answer(self: Arc<Self>, stream: UnixStream) -> Result<()> {
        let (mut stream, mut line) = (BufReader::new(stream), String::new());
        stream.read_line(&mut line).await?;
        let obey = async { self.obey(serde_json::from_str(&line)?).await };
        let done = tokio::select! {
            done = obey => done,
            _ = stream.read_u8() => return Ok(()),
        };
        let answer: Answer = done
            .map(|()| Traffic { decrypts: true, ..self.traffic.lock().clone() })
            .map_err(|error| format!("{error:#}"));
        Ok(stream.write_all(&serde_json::to_vec(&answer)?).await?)
    }

    async fn obey(&self, request: Request) -> Result<()> {
        match request {
            Request::SetUp(setup) => {
                let bucket = Bucket::new(&setup.s3, &setup.cluster_id, &setup.key)?;
                *self.links.lock() = Some((Peers::new(&setup.credentials)?, bucket));
            }
            Request::Extend(until) => *self.lease_until.lock() = Some(until),
            Request::Show { view, files, nodes } => self.show(view, &files, &nodes)?,
            Request::ShowImage { name, base, packs, patches } => {
                let tree = &mut *self.tree.lock();
                let packs = packs.iter().map(|id| tree.file(id).context("a pack is not shown"));
                let packs = packs.collect::<Result<Vec<_>>>()?;
                let image = Image { base: self.file(tree, &base)?, packs, patches };
                // It is whole here, or its template is shown, unless the file store has been lost.
                if let Some(file) = image.base.lazy().filter(|it| it.sources.read().1.is_empty()) {
                    *file.sources.write() = (base.folder, self.sources(None, &[])?);
                }
                let image = tree.add(Content::Image(image));
                tree.top.entry(name).or_insert(image);
            }
            Request::Fetch { files, time_limit } => {
                let progress = Progress::new(time_limit);
                let fill = async |id: String| {
                    let file = self.tree.lock().file(&id).and_then(|node| node.lazy().cloned());
                    file.context("a file is not shown")?.fill(&progress).await
                };
                stream::iter(files).map(Ok).try_for_each_concurrent(FILES_AT_ONCE, fill).await?;
            }
            Request::FetchBlocks { file, chunk, blocks } => {
                let late = Instant::now() + SHOW_TIMEOUT;
                let file = loop {
                    let found = self.tree.lock().file(&file).and_then(|it| it.lazy().cloned());
                    if found.is_some() || Instant::now() > late {
                        break found.context("the file is not shown")?;
                    }
                    tokio::time::sleep(Duration::from_millis(10)).await;
                };
                // The daemon hangs up when its time is up.
                file.get(chunk, blocks, tokio::time::sleep(Duration::from_secs(60))).await?;
            }
            Request::Keep(prefixes) => self.tree.lock().keep(&prefixes),
            Request::Count => {}
            Request::Quit => std::process::exit(0),
        }
        Ok(())
    }

    /// RDMA is used only for a `snapshot`.
    fn sources(&self, snapshot: Option<&str>, nodes: &[String]) -> Result<Vec<Arc<dyn Source>>> {
        let (peers, bucket) = self.links.lock().clone().context("it has not been set up")?;
        let mut sources = self.shared.clone();
        // If its link has failed, trying each node by RDMA would take too long.
        if let (Some(device), Some(id), Some(address)) = (&self.rdma, snapshot, nodes.first()) {
            let source = RdmaSource::new(device.clone(), peers.clone(), address.clone(), id.into());
            sources.push(Arc::new(source));
        }
        for address in nodes.iter().cloned() {
            sources.push(Arc::new(source::Node { peers: peers.clone(), address }));
        }
        sources.push(Arc::new(bucket));
        Ok(sources)
    }

    fn show(&self, view: String, entries: &[Entry], nodes: &[String]) -> Result<()> {
        // A template is copied once, and its node would have to pin gibibytes for that.
        let has_saved_pages = entries.iter().any(|entry| entry.path.starts_with("packs/"));
        let sources = self.sources(has_saved_pages.then_some(&view), nodes)?;
        let (tree, mut files) = (&mut *self.tree.lock(), Vec::new());
        for entry in entries {
            let node = self.file(tree, entry)?;
            if let Some(file) = node.lazy() {
                *file.sources.write() = (entry.folder.clone(), sources.clone());
            }
            files.push((entry.path.as_str(), node));
        }
        let folder = tree.add_folder(files);
        // The first stays, since jails have mounts of it. This one keeps any file that is new.
        tree.top.insert(format!("{view}.latest"), folder.clone());
        tree.top.entry(view).or_insert(folder);
        Ok(())
    }

    fn file(&self, tree: &mut Tree, entry: &Entry) -> Result<Arc<Node>> {
        match tree
            .file(&entry.id)
            .filter(|node| node.lazy().is_some_and(|it| it.is_in_file_store()))
        {
            Some(node) => Ok(node),
            None => {
                let file = Lazy::open(entry, &self.file_store, self.traffic.clone())?;
                Ok(tree.add_file(&entry.id, file))
            }
        }
    }
}
