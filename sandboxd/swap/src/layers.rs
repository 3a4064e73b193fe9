//! Makes a VMM map several files, one after the other, where it has mapped one.
//!
//! No hypervisor can back a device with more than one file. The VMM makes the calls with its own
//! rights and under its own seccomp filter, so this gives it nothing that it could not do itself.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use procfs::process::{MMPermissions, MMapPath, Process};
use sandboxd_sys::ptrace::Tracee;

use crate::PAGE;
use crate::inject::{Injector, find_syscall_instruction, number, wait_until_stopped};

/// `placeholder` and `files` are paths in the process's own root, and each file comes with its
/// length. Call it on a thread that then ends: after a failure, that kills the process.
pub fn map_over(pid: u32, placeholder: &str, files: &[(String, u64)]) -> Result<()> {
    let mappings = Process::new(pid.cast_signed())?.maps()?;
    let is_placeholder =
        |name: &MMapPath| matches!(name, MMapPath::Path(it) if it == Path::new(placeholder));
    let old = mappings.iter().find(|it| is_placeholder(&it.pathname));
    let old = old.with_context(|| format!("it has not mapped {placeholder}"))?;
    let (mut address, end) = old.address;
    ensure!(files.iter().map(|file| file.1).sum::<u64>() <= end - address, "they don't fit");
    let (protection, sharing) = match old.perms.contains(MMPermissions::SHARED) {
        true => (libc::PROT_READ, libc::MAP_SHARED),
        false => (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_NORESERVE),
    };

    let memory = File::options().read(true).write(true).open(format!("/proc/{pid}/mem"))?;
    let instruction = find_syscall_instruction(mappings.iter(), &memory);
    let tracee =
        Tracee::seize(pid).context("tracing it, which kernel.yama.ptrace_scope = 3 forbids")?;
    wait_until_stopped(&tracee)?;
    tracee.mark_syscall_stops()?;
    let injector = Injector::begin(&tracee, instruction.context("it has no vDSO")?)?;
    // This is past the part of the stack that a function may use without moving its pointer.
    let name = injector.stack_pointer().saturating_sub(PAGE / 4);
    for (path, bytes) in files {
        memory.write_all_at(format!("{path}\0").as_bytes(), name)?;
        let open = [number(libc::AT_FDCWD), name, number(libc::O_RDONLY)];
        let file = injector.checked_call(libc::SYS_openat, open).with_context(|| path.clone())?;
        let map = [address, *bytes, number(protection), number(sharing | libc::MAP_FIXED), file];
        injector.checked_call(libc::SYS_mmap, map).with_context(|| path.clone())?;
        injector.checked_call(libc::SYS_close, [file])?;
        address += bytes;
    }
    injector.end()?;
    Ok(tracee.detach()?)
}
