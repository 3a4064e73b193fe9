//! Makes a traced thread perform system calls, and leaves it as it was found.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use procfs::process::{MMapPath, MemoryMap};
use sandboxd_sys::ptrace::{Registers, Stop, Tracee};

/// A thread that has not stopped or run by then is in a wait that a container has arranged, such as
/// a frozen cgroup of its own.
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_VDSO_BYTES: u64 = 64 << 10;
const SYSCALL_BYTES: u64 = 2;
const CODE_SEGMENT_64_BIT: u64 = 0x33;

/// Waits for a thread that has just been seized to stop.
pub fn wait_until_stopped(tracee: &Tracee) -> Result<()> {
    match wait_briefly(|| tracee.poll())? {
        Some(Stop::Event) => Ok(()),
        other => bail!("a thread did not stop for its tracer: {other:?}"),
    }
}

/// A C `int`, as an argument of a system call.
pub fn number(value: libc::c_int) -> u64 {
    i64::from(value).cast_unsigned()
}

fn wait_briefly(poll: impl Fn() -> io::Result<Option<Stop>>) -> io::Result<Option<Stop>> {
    let began = Instant::now();
    loop {
        let stop = poll()?;
        if stop.is_some() || began.elapsed() > TIMEOUT {
            return Ok(stop);
        }
        std::thread::sleep(began.elapsed() / 4);
    }
}

/// A thread that is not in a system call may be in a restartable sequence, which the kernel would
/// forget to restart after an injected call.
pub fn is_in_syscall(tracee: &Tracee) -> io::Result<bool> {
    Ok(tracee.registers()?.orig_rax.cast_signed() >= 0)
}

/// The address of a `syscall` instruction in a process's vDSO, which no discarding can change.
pub fn find_syscall_instruction<'a>(
    mut mappings: impl Iterator<Item = &'a MemoryMap>,
    memory: &File,
) -> Option<u64> {
    let (start, end) = mappings.find(|it| it.pathname == MMapPath::Vdso)?.address;
    let mut code = vec![0; usize::try_from((end - start).min(MAX_VDSO_BYTES)).ok()?];
    memory.read_exact_at(&mut code, start).ok()?;
    Some(start + code.windows(2).position(|bytes| bytes == [0x0F, 0x05])? as u64)
}

#[derive(Debug)]
pub struct Injector<'a> {
    tracee: &'a Tracee,
    instruction: u64,
    registers: Registers,
    blocked_signals: u64,
}

impl<'a> Injector<'a> {
    /// `instruction` is the address of a `syscall` instruction in the thread's process.
    pub fn begin(tracee: &'a Tracee, instruction: u64) -> Result<Self> {
        let registers = tracee.registers()?;
        ensure!(registers.cs == CODE_SEGMENT_64_BIT, "it runs 32-bit code");
        let blocked_signals = tracee.replace_blocked_signals(u64::MAX)?;
        Ok(Self { tracee, instruction, registers, blocked_signals })
    }

    pub fn stack_pointer(&self) -> u64 {
        self.registers.rsp
    }

    /// Returns the call's result, which is a negative number for an error. The thread runs that one
    /// instruction and no other. After a failure it is stopped, or dead.
    pub fn call<const N: usize>(&self, number: libc::c_long, arguments: [u64; N]) -> Result<i64> {
        let [rdi, rsi, rdx, r10, r8, r9] =
            std::array::from_fn(|at| *arguments.get(at).unwrap_or(&0));
        let (rip, rax) = (self.instruction, number.cast_unsigned());
        // With no call number in `orig_rax`, the kernel has no interrupted call to restart.
        let registers = Registers {
            rip,
            rax,
            orig_rax: u64::MAX,
            rdi,
            rsi,
            rdx,
            r10,
            r8,
            r9,
            ..self.registers
        };
        self.tracee.set_registers(&registers)?;
        self.run_into_call()?;
        // A restartable sequence can divert the thread to code of its own, whose call must not run
        // while seccomp is lifted.
        let found = self.tracee.registers()?;
        let as_set = [rip + SYSCALL_BYTES, rax, rdi, rsi, rdx];
        if [found.rip, found.orig_rax, found.rdi, found.rsi, found.rdx] != as_set {
            self.tracee.set_registers(&Registers { orig_rax: u64::MAX, ..found })?;
            self.tracee.kill()?;
            bail!("it made another call");
        }
        self.tracee.run_to_syscall(0)?;
        ensure!(self.tracee.wait_alone(true)? == Some(Stop::Syscall), "it has died");
        Ok(self.tracee.registers()?.rax.cast_signed())
    }

    /// Like [`Self::call`], but a failed call is an error.
    pub fn checked_call<const N: usize>(
        &self,
        number: libc::c_long,
        arguments: [u64; N],
    ) -> Result<u64> {
        match self.call(number, arguments)? {
            error @ -4095..0 => Err(io::Error::from_raw_os_error(i32::try_from(-error)?).into()),
            result => Ok(result.cast_unsigned()),
        }
    }

    /// Runs the thread with the registers that `set` gives it, until it gets to an `int3`. Returns
    /// the registers that it then has.
    pub fn run_to_breakpoint(&self, set: impl FnOnce(Registers) -> Registers) -> Result<Registers> {
        self.tracee.set_registers(&set(Registers { orig_rax: u64::MAX, ..self.registers }))?;
        // The kernel would reset the handler of a blocked signal that an instruction raises.
        self.tracee.replace_blocked_signals(!(1 << (libc::SIGTRAP - 1)))?;
        loop {
            self.tracee.run()?;
            match self.tracee.wait_alone(true)? {
                Some(Stop::Signal(libc::SIGTRAP)) => return Ok(self.tracee.registers()?),
                Some(Stop::Event) => {}
                other => bail!("it did not get to its breakpoint: {other:?}"),
            }
        }
    }

    fn run_into_call(&self) -> Result<()> {
        let mut signal = 0;
        loop {
            self.tracee.run_to_syscall(std::mem::take(&mut signal))?;
            match wait_briefly(|| self.tracee.wait_alone(false))? {
                Some(Stop::Syscall) => return Ok(()),
                Some(Stop::Event) => {}
                // It can't be blocked, and takes effect when the thread is detached.
                Some(Stop::Signal(libc::SIGSTOP)) => signal = libc::SIGSTOP,
                Some(other) => bail!("it did not get to its call: {other:?}"),
                None => {
                    self.tracee.interrupt()?;
                    ensure!(
                        self.tracee.wait_alone(true)? == Some(Stop::Syscall),
                        "it does not run"
                    );
                    return Ok(());
                }
            }
        }
    }

    /// Puts back its registers and its blocked signals. The kernel then restarts the call that it
    /// was interrupted in, as after any stop.
    pub fn end(self) -> io::Result<()> {
        self.tracee.set_registers(&self.registers)?;
        self.tracee.replace_blocked_signals(self.blocked_signals).map(drop)
    }
}
