//! A network namespace, held by a descriptor. It has no name on the host, so it can't be leaked.

mod link;
mod traffic;

use std::fs::{self, File};
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::AsFd;

use guest_protocol::GUEST_IP;
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};
use tokio::net::{TcpSocket, TcpStream};

pub use self::traffic::TrafficWatch;

/// Where, in each namespace, the guest's outbound traffic is delivered.
pub(crate) const INTERCEPT: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 15001);

const TAP: &str = "tap0";
const THIS_THREAD: &str = "/proc/thread-self/ns/net";

#[derive(Debug)]
pub struct Namespace(pub(crate) File);

/// A guard that moves this thread back to its original namespace when dropped.
struct NamespaceGuard(Namespace);

impl Drop for NamespaceGuard {
    fn drop(&mut self) {
        if let Err(error) = self.0.join() {
            // Whatever ran on this thread next would open its sockets in a guest's namespace.
            tracing::error!("leaving a sandbox's network namespace: {error}");
            std::process::abort();
        }
    }
}

impl Namespace {
    pub(crate) fn empty() -> io::Result<Self> {
        let _guard = NamespaceGuard(Self(File::open(THIS_THREAD)?));
        sandboxd_sys::thread::unshare(UnshareFlags::NEWNET)?;
        File::open(THIS_THREAD).map(Self)
    }

    pub fn of_process(pid: u32) -> io::Result<Self> {
        File::open(format!("/proc/{pid}/ns/net")).map(Self)
    }

    /// Runs `work` on this thread, inside the namespace. Sockets and children that it creates
    /// stay there.
    pub fn enter<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let _guard = NamespaceGuard(Self(File::open(THIS_THREAD)?));
        self.join()?;
        work()
    }

    fn join(&self) -> io::Result<()> {
        Ok(move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network))?)
    }

    /// Connects to a port of whichever guest is behind the tap.
    pub async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        self.dial(SocketAddrV4::new(GUEST_IP, port)).await
    }

    /// Connects to the egress process, for [`dial_by_name`](crate::egress::dial_by_name).
    pub async fn connect_to_egress(&self) -> io::Result<TcpStream> {
        self.dial(INTERCEPT).await
    }

    async fn dial(&self, address: SocketAddrV4) -> io::Result<TcpStream> {
        let socket = self.enter(TcpSocket::new_v4)?;
        socket.set_nodelay(true)?;
        socket.connect(address.into()).await
    }

    /// Whether any socket is left, including one that is closed but still has data to send.
    pub fn has_sockets(&self) -> io::Result<bool> {
        self.counts_any(|line| !line.starts_with("FRAG"))
    }

    /// Whether an IP fragment is waiting for reassembly, which can last 30 seconds.
    pub fn has_fragments(&self) -> io::Result<bool> {
        self.counts_any(|line| line.starts_with("FRAG"))
    }

    /// The number of TCP sockets other than the egress listener.
    pub fn connections(&self) -> io::Result<usize> {
        let counts = self.read("sockstat")?;
        let open =
            counts.lines().find_map(|line| line.strip_prefix("TCP: inuse ")?.split(' ').next());
        let open = open.and_then(|count| count.parse::<usize>().ok());
        Ok(open.ok_or(io::ErrorKind::NotFound)?.saturating_sub(1))
    }

    /// The number of packets that the guest has sent.
    pub fn packets(&self) -> io::Result<u64> {
        let links = self.read("dev")?;
        let tap =
            links.lines().find_map(|line| line.trim_start().strip_prefix(TAP)?.strip_prefix(':'));
        tap.and_then(|counts| counts.split_whitespace().nth(1)?.parse().ok())
            .ok_or(io::ErrorKind::NotFound.into())
    }

    fn read(&self, table: &str) -> io::Result<String> {
        self.enter(|| fs::read_to_string(format!("/proc/thread-self/net/{table}")))
    }

    fn counts_any(&self, is_wanted: fn(&&str) -> bool) -> io::Result<bool> {
        let counts = self.read("sockstat")?;
        let words: Vec<_> =
            counts.lines().filter(is_wanted).flat_map(str::split_whitespace).collect();
        Ok(words.windows(2).any(|pair| matches!(pair[0], "inuse" | "tw") && pair[1] != "0"))
    }
}
