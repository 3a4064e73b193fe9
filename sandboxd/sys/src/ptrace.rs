//! Tracing another process's thread. All calls for one thread must come from the same thread of
//! this process.

use std::io;

pub use libc::user_regs_struct as Registers;

use crate::check;

/// Why a traced thread has stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// It is entering or leaving a system call.
    Syscall,
    /// It was interrupted, or its process was stopped by job control.
    Event,
    /// This signal is about to be delivered to it.
    Signal(i32),
    Exited,
}

/// A thread that this one traces. It stays traced until it is detached or this thread ends.
#[derive(Debug)]
pub struct Tracee(libc::pid_t);

impl Tracee {
    /// Starts tracing the thread, and asks it to stop.
    pub fn seize(tid: u32) -> io::Result<Self> {
        let tracee = Self(tid.cast_signed());
        tracee.request(libc::PTRACE_SEIZE, 0)?;
        tracee.interrupt().map(|()| tracee)
    }

    pub fn interrupt(&self) -> io::Result<()> {
        self.request(libc::PTRACE_INTERRUPT, 0)
    }

    /// Lifts the stopped thread's seccomp filters while it is traced, and has the kernel kill it
    /// if its tracer ends without detaching.
    pub fn take_control(&self) -> io::Result<()> {
        let options =
            libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_EXITKILL | libc::PTRACE_O_SUSPEND_SECCOMP;
        self.request(libc::PTRACE_SETOPTIONS, options)
    }

    /// Lets [`Stop::Syscall`] be told from a signal, and has the kernel kill the process if its
    /// tracer ends without detaching. Its seccomp filters stay in force.
    pub fn mark_syscall_stops(&self) -> io::Result<()> {
        self.request(libc::PTRACE_SETOPTIONS, libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_EXITKILL)
    }

    /// Lets it run until it gets a signal.
    pub fn run(&self) -> io::Result<()> {
        self.request(libc::PTRACE_CONT, 0)
    }

    /// Lets it run until it enters or leaves a system call. A `signal` other than 0 is delivered.
    pub fn run_to_syscall(&self, signal: i32) -> io::Result<()> {
        self.request(libc::PTRACE_SYSCALL, signal)
    }

    pub fn detach(self) -> io::Result<()> {
        self.request(libc::PTRACE_DETACH, 0)
    }

    /// Returns `None` if it has not stopped yet.
    pub fn poll(&self) -> io::Result<Option<Stop>> {
        self.wait_for(self.0, libc::WNOHANG)
    }

    /// Like [`Self::poll`], for when all other tracees are stopped. It reaps those that have been
    /// killed, since the kernel reports the death of a process's first thread only after theirs.
    pub fn wait_alone(&self, blocks: bool) -> io::Result<Option<Stop>> {
        self.wait_for(-1, if blocks { 0 } else { libc::WNOHANG })
    }

    /// Kills its process.
    pub fn kill(&self) -> io::Result<()> {
        // SAFETY: it takes only numbers. The id is not reused until this tracer has reaped it.
        check(unsafe { libc::syscall(libc::SYS_tkill, self.0, libc::SIGKILL) }).map(drop)
    }

    fn wait_for(&self, which: libc::pid_t, flags: libc::c_int) -> io::Result<Option<Stop>> {
        // Other threads' children are left to those threads.
        let (mut status, flags) = (0, flags | libc::__WALL | libc::__WNOTHREAD);
        loop {
            // SAFETY: the kernel writes one integer to `status`.
            match check(unsafe { libc::waitpid(which, &raw mut status, flags) })? {
                0 => return Ok(None),
                thread if thread.cast_signed() == self.0 => break,
                _ => {}
            }
        }
        Ok(Some(match libc::WSTOPSIG(status) {
            _ if !libc::WIFSTOPPED(status) => Stop::Exited,
            _ if status >> 16 != 0 => Stop::Event,
            signal if signal == libc::SIGTRAP | 0x80 => Stop::Syscall,
            signal => Stop::Signal(signal),
        }))
    }

    pub fn registers(&self) -> io::Result<Registers> {
        // SAFETY: the struct has only integers, for which zero is valid.
        let mut registers: Registers = unsafe { std::mem::zeroed() };
        // SAFETY: the kernel writes one such struct.
        check(unsafe { libc::ptrace(libc::PTRACE_GETREGS, self.0, 0_usize, &raw mut registers) })?;
        Ok(registers)
    }

    pub fn set_registers(&self, registers: &Registers) -> io::Result<()> {
        let registers = std::ptr::from_ref(registers);
        // SAFETY: the kernel reads one such struct.
        check(unsafe { libc::ptrace(libc::PTRACE_SETREGS, self.0, 0_usize, registers) }).map(drop)
    }

    /// Sets the signals that it blocks, and returns those that it blocked before.
    pub fn replace_blocked_signals(&self, blocked: u64) -> io::Result<u64> {
        let (mut old, size) = (0_u64, size_of::<u64>());
        // SAFETY: the kernel writes `size` bytes.
        check(unsafe { libc::ptrace(libc::PTRACE_GETSIGMASK, self.0, size, &raw mut old) })?;
        // SAFETY: the kernel reads `size` bytes.
        check(unsafe { libc::ptrace(libc::PTRACE_SETSIGMASK, self.0, size, &raw const blocked) })?;
        Ok(old)
    }

    /// The address of its `struct rseq`, to which the kernel writes whenever the thread runs.
    pub fn rseq_address(&self) -> io::Result<Option<u64>> {
        // A `struct ptrace_rseq_configuration`, which begins with the address.
        let mut configuration = [0_u64; 3];
        let (request, size) = (libc::PTRACE_GET_RSEQ_CONFIGURATION, size_of_val(&configuration));
        // SAFETY: the kernel writes at most `size` bytes.
        check(unsafe { libc::ptrace(request, self.0, size, &raw mut configuration) })?;
        Ok(Some(configuration[0]).filter(|&address| address != 0))
    }

    fn request(&self, request: libc::c_uint, number: libc::c_int) -> io::Result<()> {
        // SAFETY: each request that comes here takes a number, and touches none of our memory.
        check(unsafe { libc::ptrace(request, self.0, 0_usize, libc::c_long::from(number)) })
            .map(drop)
    }
}
