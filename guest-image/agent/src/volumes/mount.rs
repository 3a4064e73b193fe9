//! One FUSE mount, as its threads share it: one serves the kernel, one listens for the server's
//! recalls, and others wait for locks.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::net::{Shutdown, TcpStream};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use fuser::{INodeNo, Notifier};
use guest_protocol::Level;
use parking_lot::{Condvar, Mutex};
use rustix::io::{Errno, Result};
use rustix::net::sockopt;
use serde::Deserialize;

use super::client::{Client, TRY_AGAIN};
use crate::journal::Journal;

/// With no server, an operation waits for so many steps, and then fails. They are counted, since
/// the clock jumps when a guest is restored.
const WAIT_STEP: Duration = Duration::from_millis(250);
const WAIT_STEPS: u32 = 480;
/// Lets the kernel take in the last replies, before it is told that they no longer hold.
const RECALL_DELAY: Duration = Duration::from_millis(20);

/// The daemon opens these in this order.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Connection {
    Requests,
    Recalls,
}

pub struct FuseMount {
    /// With no symlink on it.
    pub(super) path: PathBuf,
    journal: Arc<Journal>,
    client: Mutex<Client>,
    is_ready: Condvar,
    /// Is held until the kernel has heard of all that has expired.
    expiring: Mutex<()>,
    /// Copies of the current connections. Shutting them down interrupts any thread that reads.
    sockets: Mutex<Vec<TcpStream>>,
    pub(super) notifier: OnceLock<Notifier>,
    pub(super) is_mounted: AtomicBool,
    is_missing: AtomicBool,
    is_held: AtomicBool,
    is_restored: AtomicBool,
    has_been_saved: AtomicBool,
}

impl FuseMount {
    pub(super) fn new(path: PathBuf, journal: Arc<Journal>) -> Self {
        Self {
            path,
            journal,
            client: Mutex::default(),
            is_ready: Condvar::new(),
            expiring: Mutex::default(),
            sockets: Mutex::default(),
            notifier: OnceLock::new(),
            is_mounted: true.into(),
            is_missing: false.into(),
            is_held: false.into(),
            is_restored: false.into(),
            has_been_saved: false.into(),
        }
    }

    pub(super) fn is_mounted(&self) -> bool {
        self.is_mounted.load(SeqCst)
    }

    pub(super) fn set_missing(&self, is_missing: bool) {
        self.is_missing.store(is_missing, SeqCst);
    }

    pub(super) fn hold(&self) {
        self.is_held.store(true, SeqCst);
    }

    pub(super) fn wait_until_idle(&self) {
        drop(self.client.lock());
    }

    pub(super) fn release(&self) {
        self.has_been_saved.store(true, SeqCst);
        self.is_held.store(false, SeqCst);
        self.is_ready.notify_all();
    }

    /// For a guest that has a new VMM. It ends any hold.
    pub(super) fn disconnect(&self) {
        self.is_restored.store(true, SeqCst);
        self.close_sockets();
        self.is_held.store(false, SeqCst);
    }

    fn close_sockets(&self) {
        for socket in self.sockets.lock().drain(..) {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    /// Runs an operation once the mount has a connection, and again if it loses that.
    pub(super) fn run<T>(&self, mut operation: impl FnMut(&mut Client) -> Result<T>) -> Result<T> {
        let (mut client, mut steps) = (self.client.lock(), 0);
        loop {
            if self.is_missing.load(SeqCst) || steps > WAIT_STEPS {
                return Err(Errno::IO);
            }
            let is_held = self.is_held.load(SeqCst);
            if !is_held && client.is_connected() && !self.is_restored.load(SeqCst) {
                let was_saved = self.has_been_saved.swap(false, SeqCst);
                let prepared = if was_saved { client.restamp_locks() } else { Ok(()) };
                match prepared.and_then(|()| operation(&mut client)) {
                    Err(TRY_AGAIN) => {}
                    result => return result,
                }
            }
            steps += u32::from(!is_held);
            self.is_ready.wait_for(&mut client, WAIT_STEP);
        }
    }

    /// For what needs no server, and so must not wait for one.
    pub(super) fn locally<T>(&self, operation: impl FnOnce(&mut Client) -> T) -> T {
        operation(&mut self.client.lock())
    }

    pub fn connect(self: Arc<Self>, connection: Connection, socket: TcpStream) -> io::Result<()> {
        socket.set_nonblocking(false)?;
        // Probes would wake a guest that sleeps, and a dead connection should leave nothing.
        sockopt::set_socket_keepalive(&socket, false)?;
        sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
        if let Connection::Requests = connection {
            self.close_sockets();
        }
        let mut sockets = self.sockets.lock();
        sockets.push(socket);
        if let [requests, recalls] = &sockets[..] {
            let (this, requests, recalls) =
                (self.clone(), requests.try_clone()?, recalls.try_clone()?);
            std::thread::Builder::new().spawn(move || this.follow(requests, recalls))?;
        }
        Ok(())
    }

    /// Rebuilds the state on a new connection, and obeys recalls until that ends.
    fn follow(&self, mut requests: TcpStream, mut recalls: TcpStream) -> io::Result<()> {
        let mut byte = [0];
        requests.read_exact(&mut byte)?;
        let number = {
            let mut client = self.client.lock();
            self.is_restored.store(false, SeqCst);
            let lost = client.connect(requests).and_then(|()| client.reclaim_locks());
            if lost.is_ok_and(|files| !files.is_empty()) {
                let message = format!(
                    "a lock in {} is lost, since another sandbox may have had it; until the locked \
                     file is closed, using it fails, and so may any change to the volume",
                    self.path.display()
                );
                self.journal.record(Level::Warn, message, &[]);
            }
            client.connections
        };
        self.is_ready.notify_all();
        while recalls.read_exact(&mut byte).is_ok() {
            self.end_lease();
        }
        // The next request might be one that can't be repeated.
        self.locally(|client| (client.connections == number).then(|| client.disconnect()));
        self.end_lease();
        Ok(())
    }

    fn end_lease(&self) {
        self.locally(Client::end_lease);
        self.expire_all(RECALL_DELAY);
    }

    /// Makes the kernel ask again for each name and attribute. It waits for operations on folders,
    /// so the thread that serves those must not call it.
    pub(super) fn expire_all(&self, delay: Duration) {
        let _expiring = self.expiring.lock();
        let nodes = self.locally(|client| client.nodes.expire_all());
        let Some(notifier) = self.notifier.get().filter(|_| !nodes.is_empty()) else { return };
        std::thread::sleep(delay);
        // These fail for what the kernel has forgotten. A name has to wait for its folder's lock.
        for (inode, _) in &nodes {
            self.expire_attributes(*inode);
        }
        for (folder, name) in nodes.iter().flat_map(|(_, links)| links) {
            let _ = notifier.expire_entry(INodeNo(*folder), OsStr::from_bytes(name));
        }
    }

    pub(super) fn expire_attributes(&self, inode: u64) {
        self.notifier.get().map(|notifier| notifier.inval_inode(INodeNo(inode), -1, 0));
    }

    /// It waits for reads and writes, so the thread that serves those must not call it.
    pub(super) fn drop_content(&self, inode: u64) {
        self.notifier.get().map(|notifier| notifier.inval_inode(INodeNo(inode), 0, 0));
    }
}
