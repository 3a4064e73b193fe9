//! The process that swaps a jail out. Its standard output is the swap file, and it prints an
//! [`Outcome`] to its standard error. If its standard input closes before the file is complete, it
//! gives up.
//!
//! It leaves the jail frozen, or as it found it. Thawing is up to the daemon.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use procfs::FromRead;
use procfs::process::Status;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use sandboxd_sys::ptrace::Tracee;
use serde::{Deserialize, Serialize};

use crate::file::{SwapFile, Writer};
use crate::freezer::is_kernel_thread;
use crate::inject::{Injector, is_in_syscall, wait_until_stopped};
use crate::pages::{AddressSpace, Budget};
use crate::timers::Deadline;
use crate::{Freezer, PAGE};

/// The hidden subcommand that must call [`run_swapper`].
pub const SWAPPER_COMMAND: &str = "swapper";
const READ_TIMEOUT: Duration = Duration::from_secs(120);
/// No further call is injected after this long. The rest of the pages then stay where they are.
const INJECTION_TIMEOUT: Duration = Duration::from_secs(20);
/// Each run of zeros costs a call, so the shorter ones stay.
const LEAST_ZEROS_BYTES: u64 = 8 * PAGE;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub mode: Mode,
    /// The jail's cgroup of version 2.
    pub cgroup: PathBuf,
    /// The cgroups that the swapper joins, so that it doesn't end with the daemon's.
    pub own_cgroups: Vec<PathBuf>,
    /// A file that the processes may map and that never changes, by their path for it.
    pub constant_file: Option<PathBuf>,
    /// More than the jail can hold.
    pub max_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Mode {
    /// Discard only the pages of zeros, so that the jail can run on with nothing swapped in.
    Zeros,
    All,
    /// All of a container, if it is quiet and none of its threads' waits ends within this time.
    IdleContainer(Duration),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Outcome {
    /// `next_timer` is known only for [`Mode::IdleContainer`].
    Done {
        next_timer: Option<Duration>,
    },
    NotIdle,
    Cancelled,
}

#[derive(Debug)]
struct Cancelled;

impl std::fmt::Display for Cancelled {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("the daemon has cancelled it")
    }
}

/// One process, and the thread of it that makes the calls.
struct Target<'a> {
    thread: u32,
    tracee: &'a Tracee,
    space: AddressSpace,
    instruction: u64,
    /// The supervisor and the agent set no alarm, and the agent's one timerfd is for its samples.
    is_users: bool,
    discard: Vec<Range<u64>>,
}

/// `job` is a [`Job`] as JSON.
pub fn run_swapper(job: &str) -> Result<()> {
    let job: Job = serde_json::from_str(job)?;
    rustix::process::setsid()?;
    for cgroup in &job.own_cgroups {
        fs::write(cgroup.join("cgroup.procs"), "0").context("joining the swappers' cgroup")?;
    }
    let file = SwapFile::from(File::from(std::io::stdout().as_fd().try_clone_to_owned()?));
    let outcome = match swap_out(&job, &file) {
        Err(error) if error.is::<Cancelled>() => Outcome::Cancelled,
        other => other?,
    };
    Ok(serde_json::to_writer(std::io::stderr(), &outcome)?)
}

fn swap_out(job: &Job, file: &SwapFile) -> Result<Outcome> {
    let (freezer, mut deadline) = (Freezer::open(&job.cgroup)?, Deadline::default());
    if let Mode::IdleContainer(least) = job.mode {
        // A frozen container's waits have no timers.
        let found = if freezer.is_set()? { None } else { Deadline::of_waits(&freezer)? };
        match found.filter(|it| it.0.is_none_or(|at| at > Instant::now() + least)) {
            Some(found) => deadline = found,
            None => return Ok(Outcome::NotIdle),
        }
    }
    freezer.freeze()?;
    // Every thread is held, since the jail is thawed for the calls. Until `take_control`, the end
    // of this process would only let them go.
    let tracees = stop_all_threads(&freezer)?;
    let mut targets = read_pages(job, &tracees, file, &mut deadline)?;

    let mut discard_all = || -> Result<()> {
        tracees.values().try_for_each(Tracee::take_control)?;
        freezer.set(false)?;
        let give_up_at = Instant::now() + INJECTION_TIMEOUT;
        for target in &mut targets {
            let finds_timers = matches!(job.mode, Mode::IdleContainer(_)) && target.is_users;
            target.discard(give_up_at, finds_timers.then_some(&mut deadline))?;
        }
        Ok(())
    };
    let discarded = discard_all();
    // If this fails, the processes die with their tracer, and so never run without their pages.
    freezer.set(true)?;
    // Detaching fails only for a thread that has been killed.
    tracees.into_values().for_each(|tracee| drop(tracee.detach()));
    discarded?;
    let next_timer = deadline.0.map(|at| at.saturating_duration_since(Instant::now()));
    Ok(Outcome::Done { next_timer })
}

/// A thread that had yet to freeze may have started another, so this looks until none is new.
fn stop_all_threads(freezer: &Freezer) -> Result<BTreeMap<u32, Tracee>> {
    let mut tracees = BTreeMap::new();
    loop {
        let mut new = BTreeMap::new();
        for thread in freezer.threads()? {
            if !tracees.contains_key(&thread) && !is_kernel_thread(thread) {
                let tracee =
                    Tracee::seize(thread).context("tracing a thread, which may have a debugger");
                new.insert(thread, tracee?);
            }
        }
        if new.is_empty() {
            return Ok(tracees);
        }
        new.values().try_for_each(wait_until_stopped)?;
        tracees.append(&mut new);
    }
}

/// Saves the pages that `job` asks for, and returns what each process is to discard.
fn read_pages<'a>(
    job: &Job,
    tracees: &'a BTreeMap<u32, Tracee>,
    file: &SwapFile,
    deadline: &mut Deadline,
) -> Result<Vec<Target<'a>>> {
    let mut processes = BTreeMap::new();
    for (&thread, tracee) in tracees {
        let status = fs::read(format!("/proc/{thread}/status"))?;
        let status = Status::from_read(String::from_utf8_lossy(&status).as_bytes())?;
        if (status.sigpnd | status.shdpnd) & !status.sigblk != 0 {
            deadline.expire();
        }
        // The first id is the host's, the second the jail's and the third a container's.
        let is_users = status.nstgid.is_some_and(|ids| ids.get(2).is_some_and(|&id| id != 1));
        // The first thread is best, since another may be a worker of the kernel's with no user
        // code.
        if status.tgid == status.pid || !processes.contains_key(&status.tgid) {
            processes.insert(status.tgid, (thread, tracee, is_users));
        }
    }

    file.clear()?;
    let (mut writer, mut targets) = (Writer::new(file), Vec::new());
    let (mut budget, give_up_at) = (Budget::new(job.max_bytes), Instant::now() + READ_TIMEOUT);
    for (thread, tracee, is_users) in processes.into_values() {
        ensure!(Instant::now() < give_up_at, "its processes were not read in {READ_TIMEOUT:?}");
        let (space, rseq) = (AddressSpace::of(thread, &mut budget)?, tracee.rseq_address()?);
        let can_call = is_in_syscall(tracee)? || !rseq.is_some_and(|at| is_in_sequence(&space, at));
        let instruction = space.syscall_instruction().filter(|_| can_call);
        ensure!(!space.has_asynchronous_io(), "it uses asynchronous I/O");
        let Some(instruction) = instruction else {
            deadline.expire();
            continue;
        };
        let (mut count, constant) = (0_u64, job.constant_file.as_deref());
        let found = space.visit_private(rseq, constant, &mut budget, |address, page| {
            count += 1;
            ensure!(!count.is_multiple_of(256) || !is_cancelled(), Cancelled);
            if job.mode == Mode::Zeros { Ok(()) } else { Ok(writer.push(thread, address, page)?) }
        })?;
        let mut discard = found.if_saved;
        if job.mode == Mode::Zeros {
            discard = found.zeros;
            discard.retain(|range| range.end - range.start >= LEAST_ZEROS_BYTES);
        }
        targets.push(Target { thread, tracee, space, instruction, is_users, discard });
    }
    ensure!(!is_cancelled(), Cancelled);
    if job.mode != Mode::Zeros {
        writer.finish().context("writing the swap file")?;
    }
    Ok(targets)
}

impl Target<'_> {
    /// A process that can't be made to discard its pages just keeps them. This fails only if it
    /// could not be left as it was.
    fn discard(&self, give_up_at: Instant, mut deadline: Option<&mut Deadline>) -> Result<()> {
        let injector = Some(self.instruction).filter(|_| Instant::now() < give_up_at);
        let injector = injector.and_then(|address| Injector::begin(self.tracee, address).ok());
        if let Some(deadline) = &mut deadline {
            let memory = &self.space.memory;
            let alarms = injector.as_ref().map(|it| deadline.add_alarms(self.thread, it, memory));
            if !matches!(alarms, Some(Ok(()))) || deadline.add_timerfds(self.thread).is_err() {
                deadline.expire();
            }
        }
        let Some(injector) = injector else {
            return Ok(());
        };
        for range in &self.discard {
            let arguments = [range.start, range.end - range.start, libc::MADV_DONTNEED as u64];
            if Instant::now() > give_up_at || injector.call(libc::SYS_madvise, arguments).is_err() {
                break;
            }
        }
        match injector.end() {
            Err(error) if error.raw_os_error() != Some(libc::ESRCH) => Err(error.into()),
            _ => Ok(()),
        }
    }
}

/// Whether the `rseq_cs` field of the `struct rseq` at `address` is set.
fn is_in_sequence(space: &AddressSpace, address: u64) -> bool {
    let mut field = [0; 8];
    space.memory.read_exact_at(&mut field, address + 8).is_err() || field != [0; 8]
}

fn is_cancelled() -> bool {
    let input = std::io::stdin();
    poll(&mut [PollFd::new(&input, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
}
