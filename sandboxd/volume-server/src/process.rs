//! The server's process: it gives up root, and then carries out the daemon's orders, each on a
//! thread of its own.

use std::collections::HashMap;
use std::convert::Infallible;
use std::fs::File;
use std::io::Write;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use parking_lot::{Condvar, Mutex};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{CWD, Mode};
use rustix::mount::{OpenTreeFlags, open_tree};
use rustix::process::{chroot, fchdir, umask};
use sandboxd_jail::SideCgroup;
use sandboxd_net::channel;

use crate::export::export;
use crate::session::Session;
use crate::tree::Tree;
use crate::volume::Volume;
use crate::wire::{Order, Outcome, Report, Storage};

const REPORT_INTERVAL: Duration = Duration::from_millis(250);

struct Server {
    volume: Volume,
    clients: Mutex<Clients>,
    session_ended: Condvar,
}

#[derive(Default)]
struct Clients {
    sessions: HashMap<String, Arc<Connection>>,
    /// How many of the daemon's orders are being carried out.
    orders: usize,
    is_deleted: bool,
}

struct Connection {
    /// A guest's is TCP, for which the same calls work.
    stream: UnixStream,
    is_replaced: AtomicBool,
}

/// The entry point. The process must be root and have one thread, and its standard input must be
/// the listening socket, at which an order is already waiting. `is_shared` says whether other
/// processes can change the files.
pub fn run(
    uid: u32,
    folder: &Path,
    storage: Storage,
    is_shared: bool,
    slots: &Path,
) -> Result<Infallible> {
    sandboxd_jail::close_from(3)?;
    SideCgroup::Volumes.enter(slots)?;
    // Each of these is a mount that is attached nowhere, so `..` can't lead out of it.
    let detach = |path: &Path| {
        open_tree(CWD, path, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)
            .with_context(|| format!("opening {}", path.display()))
    };
    let (files, descriptors) = (detach(folder)?, detach("/proc/self/fd".as_ref())?);
    let is_read_only = storage == Storage::HostFolder { is_writable: false };
    sandboxd_sys::fs::restrict_detached_mount(&files, is_read_only)?;
    let tree = Tree::new(&files, storage == Storage::Volume, "")
        .with_context(|| format!("opening the files in {}", folder.display()))?;
    let volume = Volume::new(tree, is_shared);
    fchdir(&descriptors).and_then(|()| chroot("."))?;
    umask(Mode::empty());
    sandboxd_jail::confine_file_server(uid)?;

    let (clients, session_ended) = Default::default();
    let server = Server { volume, clients, session_ended };
    thread::scope(|threads| {
        threads.spawn(|| server.volume.sweep().inspect_err(|it| tracing::warn!("sweeping: {it}")));
        loop {
            let Ok(daemon) = rustix::net::accept(std::io::stdin()) else {
                // Out of descriptors, for now.
                thread::sleep(REPORT_INTERVAL);
                continue;
            };
            server.clients.lock().orders += 1;
            let server = &server;
            let work = move || {
                server.carry_out(&daemon);
                server.end_order();
            };
            if thread::Builder::new().spawn_scoped(threads, work).is_err() {
                server.end_order();
            }
        }
    })
}

impl Server {
    fn carry_out(&self, daemon: &OwnedFd) {
        let Ok((order, mut fds)) = channel::receive(daemon) else { return };
        let outcome = match order {
            Order::Control => return self.control(daemon),
            Order::Recount => self.volume.recount().map(|()| Outcome::Done).map_err(Into::into),
            Order::Serve { name, is_writable } => self.serve(name, is_writable, fds),
            Order::Watch { name } => Ok(self.watch(&name)),
            Order::Export => (fds.pop().context("it has no pipe"))
                .and_then(|pipe| export(&self.volume.tree, File::from(pipe)))
                .map(|()| Outcome::Done),
            Order::Empty => self.empty().map(|()| Outcome::Done),
        };
        let outcome = outcome.unwrap_or_else(|error| Outcome::Failed(format!("{error:#}")));
        // The daemon that gave the order may be gone.
        let _ = channel::send(daemon, &outcome, &[]);
    }

    fn end_order(&self) {
        let mut clients = self.clients.lock();
        clients.orders -= 1;
        if clients.orders == 0 && (clients.is_deleted || self.volume.space.is_reported()) {
            std::process::exit(0);
        }
    }

    fn control(&self, daemon: &OwnedFd) {
        let is_in_doubt = self.volume.space.is_in_doubt();
        thread::scope(|threads| {
            if is_in_doubt {
                // It may have to wait for a change that needs a grant.
                let _ = thread::Builder::new().spawn_scoped(threads, || self.volume.recount());
            }
            // An error means that the daemon is gone.
            let _ = self.keep_reporting(daemon);
        });
    }

    fn keep_reporting(&self, daemon: &OwnedFd) -> std::io::Result<()> {
        let (space, mut interval) = (&self.volume.space, Duration::ZERO);
        loop {
            let report = space.report(interval);
            let orders = self.clients.lock().orders - 1;
            channel::send(daemon, &Report { orders, ..report }, &[])?;
            let Some(grant) = channel::receive(daemon)?.0 else { return Ok(()) };
            space.grant(grant);
            interval = REPORT_INTERVAL;
        }
    }

    fn serve(&self, name: String, is_writable: bool, fds: Vec<OwnedFd>) -> Result<Outcome> {
        let mut fds = fds.into_iter();
        let stream = UnixStream::from(fds.next().context("it has no connection")?);
        let (recalls, vmm) = (fds.next(), fds.next());
        stream.set_nonblocking(false)?;
        let connection = Arc::new(Connection { stream, is_replaced: false.into() });
        {
            let mut clients = self.clients.lock();
            // The old session's locks must be gone before the new one reclaims them.
            while let Some(old) = clients.sessions.get(&name) {
                old.is_replaced.store(true, Relaxed);
                old.close();
                self.session_ended.wait(&mut clients);
            }
            if clients.is_deleted {
                bail!("the volume has been deleted");
            }
            clients.sessions.insert(name.clone(), connection.clone());
        }
        let mut stream = &connection.stream;
        thread::scope(|threads| {
            // A guest that is killed closes nothing.
            let watch = |vmm| {
                let hang_up = PollFd::new(&connection.stream, PollFlags::RDHUP);
                let _ = poll(&mut [PollFd::new(vmm, PollFlags::IN), hang_up], None);
                connection.close();
            };
            let watcher = vmm.as_ref().map(|vmm| {
                thread::Builder::new().spawn_scoped(threads, move || watch(vmm)).map(drop)
            });
            let mut session = Session::new(&self.volume, is_writable, recalls);
            // The byte tells the client that the daemon no longer reads from the connection.
            let started = watcher.unwrap_or(Ok(())).and_then(|()| stream.write_all(&[0]));
            let _ = started.and_then(|()| session.serve(stream));
            connection.close();
        });
        self.clients.lock().sessions.remove(&name);
        self.session_ended.notify_all();
        Ok(connection.outcome())
    }

    fn watch(&self, name: &str) -> Outcome {
        let mut clients = self.clients.lock();
        let Some(watched) = clients.sessions.get(name).cloned() else { return Outcome::Done };
        let is_open = |clients: &mut Clients| {
            clients.sessions.get(name).is_some_and(|it| Arc::ptr_eq(it, &watched))
        };
        self.session_ended.wait_while(&mut clients, is_open);
        watched.outcome()
    }

    fn empty(&self) -> Result<()> {
        let mut clients = self.clients.lock();
        clients.is_deleted = true;
        clients.sessions.values().for_each(|session| session.close());
        self.session_ended.wait_while(&mut clients, |clients| !clients.sessions.is_empty());
        drop(clients);
        Ok(self.volume.delete_all()?)
    }
}

impl Connection {
    /// Interrupts the thread that serves it.
    fn close(&self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }

    fn outcome(&self) -> Outcome {
        if self.is_replaced.load(Relaxed) { Outcome::Replaced } else { Outcome::Done }
    }
}
