//! Makes a VMM map ranges of files over its guest's memory, copy-on-write.
//!
//! No hypervisor can back memory with more than one file. The VMM makes the calls with its own
//! rights and under its own seccomp filter, so all that it gains is the files.

use std::fs::File;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use procfs::process::Process;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use sandboxd_sys::ptrace::{Registers, Tracee};
use serde::{Deserialize, Serialize};

use crate::PAGE;
use crate::inject::{Injector, find_syscall_instruction, number, wait_until_stopped};

/// Calls `mmap` for each of the `r12` entries at `rbx`, and stops at the first that fails. That is
/// some twenty times quicker than injecting each call.
#[rustfmt::skip]
const MMAP_LOOP: [u8; 37] = [
    0x48, 0x8B, 0x3B,       // next: mov rdi, [rbx]
    0x48, 0x8B, 0x73, 0x08, //       mov rsi, [rbx + 8]
    0x4C, 0x8B, 0x43, 0x10, //       mov r8, [rbx + 16]
    0x4C, 0x8B, 0x4B, 0x18, //       mov r9, [rbx + 24]
    0xB8, 0x09, 0, 0, 0,    //       mov eax, SYS_mmap
    0x0F, 0x05,             //       syscall
    0x48, 0x39, 0xF8,       //       cmp rax, rdi
    0x75, 0x09,             //       jne end
    0x48, 0x83, 0xC3, 0x20, //       add rbx, 32
    0x49, 0xFF, 0xCC,       //       dec r12
    0x75, 0xDC,             //       jnz next
    0xCC,                   // end:  int3
];
const ENTRY_BYTES: u64 = 32;
const MAX_FILES: usize = 64;
const READ_WRITE: libc::c_int = libc::PROT_READ | libc::PROT_WRITE;

/// `file` is an index into a list of files.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FileRange {
    pub address: u64,
    pub bytes: u64,
    pub file: usize,
    pub offset: u64,
}

struct Target<'a> {
    pid: u32,
    memory: File,
    injector: Injector<'a>,
    /// A mapping of ours in the process: a page of code, a page for arguments, and the entries.
    scratch: u64,
}

/// Nothing in the process may write to the ranges meanwhile. After a failure, each range is either
/// replaced or as it was, or else the process is killed when the calling thread ends.
pub fn map_ranges(pid: u32, files: &[File], ranges: &[FileRange]) -> Result<()> {
    if ranges.is_empty() {
        return Ok(());
    }
    let memory = File::options().read(true).write(true).open(format!("/proc/{pid}/mem"))?;
    let instruction =
        find_syscall_instruction(Process::new(pid.cast_signed())?.maps()?.iter(), &memory);
    let instruction = instruction.context("it has no vDSO")?;
    let tracee = Tracee::seize(pid).context("tracing it")?;
    wait_until_stopped(&tracee)?;
    tracee.mark_syscall_stops()?;
    let mut target =
        Target { pid, memory, injector: Injector::begin(&tracee, instruction)?, scratch: 0 };
    let mapped = target.with_scratch(files, ranges);
    // An `mmap` that runs out of memory may have removed the old mapping already.
    let is_whole = |range: &FileRange| target.memory.read_exact_at(&mut [0], range.address).is_ok();
    if mapped.is_ok() || ranges.iter().all(is_whole) {
        target.injector.end()?;
        tracee.detach()?;
    }
    mapped
}

impl Target<'_> {
    fn with_scratch(&mut self, files: &[File], ranges: &[FileRange]) -> Result<()> {
        let bytes = 2 * PAGE + ranges.len() as u64 * ENTRY_BYTES;
        let flags = number(libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        self.scratch = self
            .injector
            .checked_call(libc::SYS_mmap, [0, bytes, number(READ_WRITE), flags, u64::MAX])?;
        let mut opened = Vec::new();
        let mapped = self.receive(files, &mut opened).and_then(|files| self.map(&files, ranges));
        for descriptor in opened {
            self.injector.checked_call(libc::SYS_close, [descriptor.into()])?;
        }
        self.injector.checked_call(libc::SYS_munmap, [self.scratch, bytes])?;
        mapped
    }

    /// Sends it the files over a socket, since they lie outside its jail. Returns its descriptors for
    /// them, and adds all that it must close to `opened`.
    fn receive(&self, files: &[File], opened: &mut Vec<u32>) -> Result<Vec<u32>> {
        // The offsets are those of a `struct msghdr`, its `iovec`, a byte of data, and a `cmsghdr`.
        let [message, vector, byte, control] = [0, 64, 80, 96].map(|at| self.scratch + PAGE + at);
        let (family, kind) = (number(libc::AF_UNIX), number(libc::SOCK_DGRAM));
        self.injector.checked_call(libc::SYS_socketpair, [family, kind, 0, message])?;
        let pair = self.read_ints(message, 2)?;
        opened.extend(&pair);

        let pid = Pid::from_raw(self.pid.cast_signed()).context("it has no pid")?;
        let process = pidfd_open(pid, PidfdFlags::empty())?;
        let socket = pidfd_getfd(process, pair[0].cast_signed(), PidfdGetfdFlags::empty())?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let (mut rights, descriptors) =
            (SendAncillaryBuffer::new(&mut space), Vec::from_iter(files.iter().map(AsFd::as_fd)));
        ensure!(
            rights.push(SendAncillaryMessage::ScmRights(&descriptors)),
            "there are too many files"
        );
        sendmsg(
            socket,
            &[IoSlice::new(&[0])],
            &mut rights,
            SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
        )?;

        self.write_words(message, [0, 0, vector, 1, control, PAGE / 2, 0, 0, byte, 1])?;
        let arguments = [pair[1].into(), message, number(libc::MSG_DONTWAIT)];
        self.injector.checked_call(libc::SYS_recvmsg, arguments)?;
        let count = (self.read_ints(control, 1)?[0] as usize).saturating_sub(16) / 4;
        let received = self.read_ints(control + 16, count.min(files.len()))?;
        opened.extend(&received);
        ensure!(count == files.len(), "it could not take the files");
        Ok(received)
    }

    fn map(&self, files: &[u32], ranges: &[FileRange]) -> Result<()> {
        let entries = self.scratch + 2 * PAGE;
        let entry = |it: &FileRange| [it.address, it.bytes, files[it.file].into(), it.offset];
        self.write_words(entries, ranges.iter().flat_map(entry))?;
        self.memory.write_all_at(&MMAP_LOOP, self.scratch)?;
        let executable = number(libc::PROT_READ | libc::PROT_EXEC);
        self.injector.checked_call(libc::SYS_mprotect, [self.scratch, PAGE, executable])?;
        let end = self.injector.run_to_breakpoint(|registers| Registers {
            rip: self.scratch,
            rbx: entries,
            r12: ranges.len() as u64,
            rdx: number(READ_WRITE),
            r10: number(libc::MAP_PRIVATE | libc::MAP_FIXED | libc::MAP_NORESERVE),
            ..registers
        })?;
        let error = i32::try_from(end.rax.wrapping_neg()).unwrap_or(libc::EINVAL);
        ensure!(end.r12 == 0, "its mmap failed: {}", std::io::Error::from_raw_os_error(error));
        Ok(())
    }

    fn read_ints(&self, address: u64, count: usize) -> Result<Vec<u32>> {
        let mut ints = vec![[0; 4]; count];
        self.memory.read_exact_at(ints.as_flattened_mut(), address)?;
        Ok(ints.into_iter().map(u32::from_ne_bytes).collect())
    }

    fn write_words(&self, address: u64, words: impl IntoIterator<Item = u64>) -> Result<()> {
        let bytes: Vec<_> = words.into_iter().flat_map(u64::to_ne_bytes).collect();
        Ok(self.memory.write_all_at(&bytes, address)?)
    }
}
