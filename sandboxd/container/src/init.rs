//! A container's first process. It waits in its namespaces, and then becomes the agent.
#![expect(unsafe_code, reason = "clone3 and fork have no safe wrapper")]

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use guest_protocol::BUILDAH_PARAMETER;
use guest_protocol::container::{AGENT, Size};
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags};
use rustix::process::{Gid, Pid, Signal, Uid, WaitOptions, kill_process, waitpid};
use rustix::thread::{self, CapabilitySet, LinkNameSpaceType, UnshareFlags};
use sandboxd_jail::CONTAINER_IDS;
use sandboxd_jail::root::{INERT, pivot, restrict_mount};
use sandboxd_net::channel;
use serde::{Deserialize, Serialize};

use crate::seccomp::Mounting;
use crate::{cgroup, root, seccomp, supervisor_root};

/// The capabilities that the container keeps, within its own namespaces. The agent needs
/// `SYS_ADMIN` to set the hostname, and withholds it from commands.
const CAPABILITIES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::SETFCAP)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::SYS_CHROOT)
    .union(CapabilitySet::AUDIT_WRITE)
    .union(CapabilitySet::SYS_ADMIN);

/// World-readable files in `/proc` that reveal information about the host and its other sandboxes.
#[rustfmt::skip]
const MASKED: [&str; 12] = [
    "cmdline", "config.gz", "diskstats", "interrupts", "kallsyms", "kcore", "key-users", "keys",
    "modules", "partitions", "swaps", "timer_list",
];
const MASKED_FOLDERS: [&str; 3] = ["acpi", "fs", "scsi"];
const BUSY_TIMEOUT: Duration = Duration::from_secs(10);
const CLONE_INTO_CGROUP: u64 = 1 << 33;
const CLONE_NEWTIME: libc::c_int = 0x80;
const NESTED_USERS: &str = "/proc/sys/user/max_user_namespaces";

/// What the first process is told when it is to start.
#[derive(Debug, Serialize, Deserialize)]
pub struct InitStart {
    pub size: Size,
    /// If the container runs Buildah, its further mounts: its own path, and the supervisor's.
    pub buildah_mounts: Option<Vec<(String, String)>>,
}

/// The supervisor's handle to the first process, while that waits to start.
pub struct InitProcess {
    pub pid: Pid,
    channel: OwnedFd,
    /// The process's standard error. The agent closes it once it is listening.
    errors: PipeReader,
}

impl InitProcess {
    /// Forks the process into new namespaces. The caller must have only one thread.
    pub fn fork(first_id: u32) -> Result<Self> {
        let ((ours, theirs), (errors, writer)) = (channel::pair()?, io::pipe()?);
        let cgroup = File::open(cgroup::GUEST)?;
        // With a time namespace, CRIU keeps the monotonic clock from going back after a reboot.
        let namespaces = libc::CLONE_NEWUSER
            | libc::CLONE_NEWPID
            | libc::CLONE_NEWNET
            | libc::CLONE_NEWIPC
            | libc::CLONE_NEWUTS
            | CLONE_NEWTIME;
        // SAFETY: the struct has only integers, for which zero is valid.
        let mut arguments: libc::clone_args = unsafe { std::mem::zeroed() };
        arguments.flags = u64::from(namespaces.cast_unsigned()) | CLONE_INTO_CGROUP;
        arguments.exit_signal = libc::SIGCHLD.cast_unsigned().into();
        arguments.cgroup = cgroup.as_raw_fd().cast_unsigned().into();
        // SAFETY: as with fork. No other thread can hold a lock, and the child never returns.
        let pid = unsafe {
            libc::syscall(libc::SYS_clone3, &raw const arguments, size_of_val(&arguments))
        };
        if pid < 0 {
            return Err(io::Error::last_os_error()).context("creating namespaces");
        }
        let Some(pid) = Pid::from_raw(pid.try_into()?) else {
            drop((ours, cgroup));
            let Err(error) = become_agent(&theirs, writer.into());
            eprintln!("{error:#}");
            std::process::exit(1);
        };
        for map in ["uid_map", "gid_map"] {
            fs::write(format!("/proc/{pid}/{map}"), format!("0 {first_id} {CONTAINER_IDS}"))
                .with_context(|| format!("giving the container the ids from {first_id}"))?;
        }
        Ok(Self { pid, channel: ours, errors })
    }

    pub fn users(&self) -> io::Result<File> {
        File::open(format!("/proc/{}/ns/user", self.pid))
    }

    /// Tells the process to exec the agent, and returns once the agent is listening.
    pub fn start(self, start: &InitStart) -> Result<Pid> {
        channel::send(&self.channel, start, &[])?;
        let mut output = Vec::new();
        self.errors.take(4096).read_to_end(&mut output)?;
        ensure!(output.is_empty(), "starting the agent: {}", String::from_utf8_lossy(&output));
        Ok(self.pid)
    }

    pub fn kill(self) -> Result<()> {
        kill_process(self.pid, Signal::KILL)?;
        Ok(waitpid(Some(self.pid), WaitOptions::empty()).map(drop)?)
    }
}

fn become_agent(supervisor: &OwnedFd, errors: OwnedFd) -> Result<Infallible> {
    rustix::stdio::dup2_stderr(errors)?;
    let usual_filter = seccomp::compile(Mounting::Forbidden);
    let (InitStart { size, buildah_mounts }, _) = channel::receive(supervisor)?;
    let runs_buildah = buildah_mounts.is_some();
    let filter = if runs_buildah { seccomp::compile(Mounting::Allowed) } else { usual_filter };

    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT)?;
    thread::set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT)?;
    rustix::process::setsid()?;
    fs::write(NESTED_USERS, "0").context("forbidding nested user namespaces")?;
    enter_root(size, buildah_mounts.unwrap_or_default()).context("building the root")?;

    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    for capability in CapabilitySet::all().difference(CAPABILITIES).iter() {
        match thread::remove_capability_from_bounding_set(capability) {
            // This kernel lacks it.
            Err(rustix::io::Errno::INVAL) => {}
            other => other?,
        }
    }
    // seccompiler would also set no_new_privs, under which sudo can't work.
    sandboxd_sys::seccomp::apply(&filter).context("applying seccomp")?;
    let (mut agent, began) = (Command::new(AGENT), Instant::now());
    agent.arg(serde_json::to_string(&size)?).env_clear();
    agent.envs(runs_buildah.then_some((BUILDAH_PARAMETER, "1")));
    loop {
        // A child that the daemon forked while it wrote the file has that open until its own exec.
        let error = agent.exec();
        ensure!(
            error.kind() == io::ErrorKind::ExecutableFileBusy && began.elapsed() < BUSY_TIMEOUT,
            error
        );
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Pivots into the container's root and mounts its file systems. Symlinks in an image may point
/// anywhere, so no path inside the image is followed before the pivot.
fn enter_root(size: Size, further_mounts: Vec<(String, String)>) -> Result<()> {
    sandboxd_sys::thread::unshare(UnshareFlags::NEWNS)?;
    // The kernel allows a new /proc mount only while another one is visible, so create it before
    // the pivot.
    let system = mount::fsopen("proc", FsOpenFlags::FSOPEN_CLOEXEC)?;
    mount::fsconfig_create(&system)?;
    let inert = MountAttrFlags::MOUNT_ATTR_NOSUID
        | MountAttrFlags::MOUNT_ATTR_NODEV
        | MountAttrFlags::MOUNT_ATTR_NOEXEC;
    let proc = mount::fsmount(system, FsMountFlags::FSMOUNT_CLOEXEC, inert)?;
    let mut trees = Vec::new();
    let usual = root::external_mounts().into_iter().map(|(target, source)| (target.into(), source));
    for (target, source) in usual.chain(further_mounts) {
        trees.push((target, supervisor_root::clone_mount(source)?));
    }
    mount::mount_bind(root::ROOT, root::ROOT)?;
    pivot(root::ROOT.as_ref())?;

    supervisor_root::attach(proc, "/proc")?;
    mount::mount_bind("/proc/sys", "/proc/sys")?;
    restrict_mount("/proc/sys", MountFlags::RDONLY | INERT)?;
    for (target, tree) in trees {
        supervisor_root::attach(tree, &target)?;
    }
    let terminals = c"gid=5,mode=620,ptmxmode=666,max=256";
    mount::mount("devpts", "/dev/pts", "devpts", MountFlags::NOSUID, terminals)?;
    let limits = root::shm_limits(size.memory_bytes)?;
    mount::mount("tmpfs", root::SHM, "tmpfs", root::SHM_FLAGS, limits.as_c_str())?;
    let masks = MASKED.map(|name| ("/dev/null", name));
    for (source, name) in masks.into_iter().chain(MASKED_FOLDERS.map(|name| ("/sys/empty", name))) {
        match mount::mount_bind(source, format!("/proc/{name}")) {
            Err(rustix::io::Errno::NOENT) => {}
            other => other.with_context(|| format!("masking /proc/{name}"))?,
        }
    }
    Ok(())
}

/// Forbids nested user namespaces in a container that CRIU has restored. The sysctl applies to the
/// namespace of the process that writes it, so a child joins that namespace to write it.
pub fn forbid_nested_users(pid: Pid) -> Result<()> {
    let users = File::open(format!("/proc/{pid}/ns/user"))?;
    // SAFETY: the supervisor has one thread, and the child never returns.
    let child = unsafe { libc::fork() };
    ensure!(child >= 0, io::Error::last_os_error());
    let Some(child) = Pid::from_raw(child) else {
        let joined =
            thread::move_into_link_name_space(users.as_fd(), Some(LinkNameSpaceType::User));
        std::process::exit((joined.is_err() || fs::write(NESTED_USERS, "0").is_err()).into());
    };
    let status = waitpid(Some(child), WaitOptions::empty())?.and_then(|it| it.1.exit_status());
    ensure!(status == Some(0), "nested user namespaces could not be forbidden");
    Ok(())
}
