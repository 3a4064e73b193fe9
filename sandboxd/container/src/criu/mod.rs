//! Saves and restores a container's processes with CRIU, which also recreates the container's
//! namespaces. The supervisor provides the mounts, the network and the cgroups.

mod image;
mod rpc;
mod share;

use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use procfs::net::TcpState;
use procfs::process::Process;
use rustix::mount::UnmountFlags;
use rustix::process::Pid;
use sandboxd_jail::CONTAINER_IDS;

use self::image::{IdRange, Image, Users};
use self::rpc::{Event, NFTABLES_LOCK, NO_LOCK, Options, PROGRAM, RequestType, Worker};
pub use self::share::{Trust, share_pages};
use crate::cgroup::{self, Members};
use crate::{root, supervisor_root};

/// CRIU's cache of the kernel's features. Without it, CRIU spends 30 ms probing at each run.
const KDAT: &str = "/run/criu.kdat";
/// A file that we add to CRIU's images. It holds the [`Members`].
const MEMBERS: &str = "commands.json";
/// Another file that we add to CRIU's images. Without it, a restored container gets a new boot id.
pub const BOOT_ID_FILE: &str = "boot_id";

/// Checks that the CRIU in `tree` works on this host, and prints its cache of the kernel's
/// features.
pub fn run_probe(tree: &Path) -> Result<()> {
    sandboxd_jail::root::enter_namespaces(&[])?;
    let tokio = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    supervisor_root::enter(tree, Vec::new())?;
    let network = tokio.block_on(sandboxd_net::Namespace::closed())?;
    let output = network.enter(|| Command::new(PROGRAM).arg("check").env_clear().output());
    let output = output.context("running CRIU")?;
    ensure!(output.status.success(), rpc::errors(&output.stderr));
    Ok(io::stdout().write_all(&fs::read(KDAT)?)?)
}

pub fn install_kdat(kdat: &[u8]) -> io::Result<()> {
    fs::write(KDAT, kdat)
}

/// A finished checkpoint whose processes CRIU still holds.
///
/// CRIU has created temporary links to files that were open but deleted, and removes those links
/// when it releases the processes. So the disk must be saved before [`Self::release`].
pub struct PendingDump {
    worker: Worker,
    folder: String,
}

pub fn dump(agent: Pid, folder: &str) -> Result<PendingDump> {
    let dump = || {
        fs::create_dir_all(folder)?;
        fs::write(format!("{folder}/{MEMBERS}"), serde_json::to_vec(&Members::read()?)?)?;
        fs::copy(root::BOOT_ID, format!("{folder}/{BOOT_ID_FILE}"))?;
        let mut external_mounts: Vec<_> =
            root::external_mounts().into_iter().map(|(path, _)| path).collect();
        // Treat an empty /dev/shm as external, or CRIU would start three programs at each restore
        // to unpack nothing.
        external_mounts.extend(root::has_empty_shm(agent).then_some(root::SHM));
        let external = external_mounts.iter().map(|path| format!("mnt[{path}]:{path}"));
        let options = Options {
            pid: Some(agent.as_raw_pid()),
            leave_running: Some(true),
            // Without the lock, whichever end of a connection is restored first gets a reset from
            // the other end.
            network_lock: Some(if has_connections(agent)? { NFTABLES_LOCK } else { NO_LOCK }),
            freeze_cgroup: Some(cgroup::GUEST.into()),
            external: external.collect(),
            ..Options::base(folder)
        };
        let mut worker = Worker::start(RequestType::Dump, options)?;
        loop {
            match worker.next()? {
                Event::Reached(stage, _) if stage == "post-dump" => return Ok(worker),
                Event::Reached(..) => {}
                Event::Done(_) => bail!("CRIU released the processes before the dump was complete"),
            }
        }
    };
    let worker = dump().inspect_err(|_| drop(fs::remove_dir_all(folder)))?;
    Ok(PendingDump { worker, folder: folder.into() })
}

fn has_connections(agent: Pid) -> Result<bool> {
    let agent = Process::new(agent.as_raw_pid())?;
    let mut sockets = agent.tcp()?.into_iter().chain(agent.tcp6().unwrap_or_default());
    Ok(sockets.any(|socket| !matches!(socket.state, TcpState::Listen | TcpState::TimeWait)))
}

impl PendingDump {
    pub fn release(mut self) -> Result<()> {
        while let Event::Reached(..) = self.worker.next()? {}
        Ok(fs::remove_dir_all(&self.folder)?)
    }
}

/// Restores the checkpoint in `folder`, and returns the pid of the running agent. `prepare_slot` is
/// called with that pid once the namespaces exist, before anything else is restored.
pub fn restore(
    folder: &str,
    first_id: u32,
    prepare_slot: impl Fn(Pid) -> Result<()>,
) -> Result<Pid> {
    let members: Members = serde_json::from_slice(&fs::read(format!("{folder}/{MEMBERS}"))?)?;
    members.create_groups(first_id)?;
    if let Ok(boot_id) = fs::read(format!("{folder}/{BOOT_ID_FILE}")) {
        fs::write(root::BOOT_ID, boot_id)?;
    }
    move_ids(folder, first_id).context("giving the checkpoint this slot's ids")?;
    let external_mounts =
        root::external_mounts().into_iter().chain([(root::SHM, root::EMPTY_SHM.into())]);
    let external = external_mounts.map(|(path, source)| format!("mnt[{path}]:{source}"));
    let options = Options {
        root: Some(root::ROOT.into()),
        external: external.collect(),
        ..Options::base(folder)
    };
    let mut worker = Worker::start(RequestType::Restore, options)?;
    let agent = loop {
        match worker.next()? {
            Event::Reached(stage, Some(pid)) if stage == "setup-namespaces" => prepare_slot(pid)?,
            Event::Reached(stage, _) if stage == "post-setup-namespaces" => {
                // Each cgroup move briefly stalls forks on the host, and a long restore gains
                // little from them, so their number is limited.
                for _ in 0..20 {
                    if worker.poll_event(cgroup::PREPARE_TO_MOVE_INTERVAL)? {
                        break;
                    }
                    cgroup::prepare_to_move()?;
                }
            }
            Event::Reached(stage, _) if stage == "post-restore" => members.move_to_cgroups()?,
            // CRIU detaches thread by thread, and fails if a process exits before it has detached
            // from all. Freezing prevents that.
            Event::Reached(stage, _) if stage == "pre-resume" => cgroup::freeze()?,
            Event::Reached(..) => {}
            Event::Done(agent) => break agent.context("CRIU named no process")?,
        }
    };
    cgroup::thaw()?;
    // A snapshot's images are in their own tmpfs, which this frees. A template's images are not a
    // mount, so there the call fails harmlessly.
    let _ = rustix::mount::unmount(folder, UnmountFlags::DETACH);
    Ok(agent)
}

/// Points the checkpoint's user namespace at this slot's id range. All other images hold ids as the
/// container sees them, and need no change. The image may be shared with other slots, so a new one
/// is mounted over it.
fn move_ids(folder: &str, first_id: u32) -> Result<()> {
    let path = image::named(folder.as_ref(), "userns-")?.pop().context("it has no users")?;
    let range = vec![IdRange { first: 0, on_host: first_id, count: CONTAINER_IDS }];
    let mut image = Image::read(&path)?;
    image.entries.clear();
    image.push(&Users { users: range.clone(), groups: range });
    image.write("/run/users.img".as_ref())?;
    Ok(rustix::mount::mount_bind("/run/users.img", path)?)
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn an_open_tcp_connection_is_found() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let _client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        assert!(has_connections(rustix::process::getpid()).unwrap());
    }
}
