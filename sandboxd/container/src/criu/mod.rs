//! Saves and restores a container's processes with CRIU, which also makes its namespaces again.
//! The supervisor gives them their files, their network and their groups.

mod image;
mod rpc;
mod share;

use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use rustix::mount::UnmountFlags;
use rustix::process::Pid;
use sandboxd_jail::CONTAINER_IDS;

use self::image::{IdRange, Image, Users};
use self::rpc::{Event, NFTABLES_LOCK, NO_LOCK, Options, PROGRAM, Request, Worker};
pub use self::share::{Trust, share_pages};
use crate::group::{self, Members};
use crate::{home, root};

/// What CRIU has learnt of the kernel. It would spend 30 ms on that at each run.
const FACTS: &str = "/run/criu.kdat";
/// Ours, among CRIU's images.
const MEMBERS: &str = "commands.json";
/// Ours too. Without it, a restored container has a new one.
pub const BOOT_ID_FILE: &str = "boot_id";

/// Checks that the CRIU in `tree` works here, and prints its facts.
pub fn run_probe(tree: &Path) -> Result<()> {
    sandboxd_jail::root::leave_host(&[])?;
    let tokio = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    home::enter(tree, Vec::new())?;
    let network = tokio.block_on(sandboxd_net::Namespace::closed())?;
    let output = network.enter(|| Command::new(PROGRAM).arg("check").env_clear().output());
    let output = output.context("running CRIU")?;
    ensure!(output.status.success(), rpc::errors(&output.stderr));
    Ok(io::stdout().write_all(&fs::read(FACTS)?)?)
}

pub fn install_facts(facts: &[u8]) -> io::Result<()> {
    fs::write(FACTS, facts)
}

/// A finished checkpoint, whose processes CRIU still holds. It has linked files that were open but
/// had lost their names, and removes those links when it lets go: so the disk is saved first.
pub struct Held {
    worker: Worker,
    folder: String,
}

pub fn dump(agent: Pid, folder: &str) -> Result<Held> {
    let dump = || {
        fs::create_dir_all(folder)?;
        fs::write(format!("{folder}/{MEMBERS}"), serde_json::to_vec(&Members::read()?)?)?;
        fs::copy(root::BOOT_ID, format!("{folder}/{BOOT_ID_FILE}"))?;
        let mut given: Vec<_> = root::given().into_iter().map(|(path, _)| path).collect();
        // CRIU would start three programs at each restore, to unpack nothing.
        given.extend(root::has_empty_shm(agent).then_some(root::SHM));
        let external = given.iter().map(|path| format!("mnt[{path}]:{path}"));
        let options = Options {
            pid: Some(agent.as_raw_pid()),
            leave_running: Some(true),
            // Without it, the end of a connection that is restored first is reset by the other.
            network_lock: Some(if has_connections(agent)? { NFTABLES_LOCK } else { NO_LOCK }),
            freeze_cgroup: Some(group::GUEST.into()),
            external: external.collect(),
            ..Options::usual(folder)
        };
        let mut worker = Worker::start(Request::Dump, options)?;
        loop {
            match worker.next()? {
                Event::Reached(stage, _) if stage == "post-dump" => return Ok(worker),
                Event::Reached(..) => {}
                Event::Done(_) => bail!("CRIU has let go too soon"),
            }
        }
    };
    let worker = dump().inspect_err(|_| drop(fs::remove_dir_all(folder)))?;
    Ok(Held { worker, folder: folder.into() })
}

fn has_connections(agent: Pid) -> Result<bool> {
    const LISTENING: &str = "0A";
    const TIME_WAIT: &str = "06";
    let six = fs::read_to_string(format!("/proc/{agent}/net/tcp6")).unwrap_or_default();
    let tables = fs::read_to_string(format!("/proc/{agent}/net/tcp"))? + &six;
    let mut states = tables.lines().filter_map(|line| line.split_whitespace().nth(3));
    Ok(states.any(|state| !["st", LISTENING, TIME_WAIT].contains(&state)))
}

impl Held {
    pub fn release(mut self) -> Result<()> {
        while let Event::Reached(..) = self.worker.next()? {}
        Ok(fs::remove_dir_all(&self.folder)?)
    }
}

/// Returns the agent, which runs. `prepare_slot` gets it when it has its namespaces and nothing else.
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
    let given = root::given().into_iter().chain([(root::SHM, root::EMPTY_SHM.into())]);
    let external = given.map(|(path, source)| format!("mnt[{path}]:{source}"));
    let options = Options {
        root: Some(root::ROOT.into()),
        external: external.collect(),
        ..Options::usual(folder)
    };
    let mut worker = Worker::start(Request::Restore, options)?;
    let agent = loop {
        match worker.next()? {
            Event::Reached(stage, Some(pid)) if stage == "setup-namespaces" => prepare_slot(pid)?,
            Event::Reached(stage, _) if stage == "post-setup-namespaces" => {
                // Each move holds up the host's forks for a moment, and a long restore gains little.
                for _ in 0..20 {
                    if worker.has_news(group::READY_TO_MOVE_FOR)? {
                        break;
                    }
                    group::prepare_to_move()?;
                }
            }
            Event::Reached(stage, _) if stage == "post-restore" => members.place()?,
            // CRIU lets go thread by thread, and fails if a process exits before it has let go of all.
            Event::Reached(stage, _) if stage == "pre-resume" => group::freeze()?,
            Event::Reached(..) => {}
            Event::Done(agent) => break agent.context("CRIU named no process")?,
        }
    };
    group::thaw()?;
    // A snapshot's images are in a tmpfs of their own. A template's are no mount.
    let _ = rustix::mount::unmount(folder, UnmountFlags::DETACH);
    Ok(agent)
}

/// All other images have ids as the container sees them. This one is covered, as it may be shared.
fn move_ids(folder: &str, first_id: u32) -> Result<()> {
    let path = image::named(folder.as_ref(), "userns-")?.pop().context("it has no users")?;
    let range = vec![IdRange { first: 0, on_host: first_id, count: CONTAINER_IDS }];
    let mut image = Image::read(&path)?;
    image.entries.clear();
    image.push(&Users { users: range.clone(), groups: range });
    image.write("/run/users.img".as_ref())?;
    Ok(rustix::mount::mount_bind("/run/users.img", path)?)
}
