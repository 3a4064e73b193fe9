//! The steps by which a process drops root. Each acts only on the calling thread, so they must run
//! before the process starts a second one.
#![expect(unsafe_code, reason = "close_range, signal and unshare have no safe wrapper")]

use std::io;

use anyhow::{Context, Result};
use landlock::{
    ABI, Access, AccessFs, BitFlags, Ruleset, RulesetAttr, RulesetCreatedAttr, path_beneath_rules,
};
use rustix::process::{Gid, Resource, Rlimit, Uid, setrlimit};
use rustix::thread::{self, CapabilitySet};

use crate::seccomp;

/// Confines a helper process that needs the host's network, but no files except the resolver's
/// configuration.
pub fn confine_service(uid: u32) -> Result<()> {
    close_from(3).context("closing descriptors")?;
    drop_root(uid)?;
    let read = BitFlags::from(AccessFs::ReadFile);
    restrict_files(&[("/etc/resolv.conf", read), ("/etc/hosts", read)])?;
    Ok(seccompiler::apply_filter(&seccomp::for_service()?)?)
}

/// Confines the pager like [`confine_service`], with three differences: it keeps its descriptors,
/// it may write in its working folder, and it may read `more` and the files needed to resolve host
/// names and verify certificates. It may also get the RDMA devices.
pub fn confine_pager(uid: u32, more: &[&str], uses_rdma: bool) -> Result<()> {
    drop_root(uid)?;
    let certificates = std::env::var("SSL_CERT_FILE").ok();
    let readable =
        ["/etc", "/lib", "/usr"].iter().chain(more).copied().chain(certificates.as_deref());
    let read = AccessFs::ReadFile | AccessFs::ReadDir;
    let write = AccessFs::WriteFile | AccessFs::Truncate | AccessFs::MakeReg | AccessFs::RemoveFile;
    let mut allowed: Vec<_> =
        readable.map(|path| (path, read)).chain([(".", read | write)]).collect();
    if uses_rdma {
        allowed.extend([
            ("/sys", read),
            ("/dev/infiniband", read | AccessFs::WriteFile | AccessFs::IoctlDev),
        ]);
    }
    restrict_files(&allowed)?;
    Ok(seccompiler::apply_filter(&seccomp::for_pager()?)?)
}

/// Confines a volume's server, which can then open no socket. It must already have a root in which
/// it reaches only its volume.
pub fn confine_file_server(uid: u32) -> Result<()> {
    drop_root(uid)?;
    Ok(seccompiler::apply_filter(&seccomp::for_file_server()?)?)
}

/// Confines a process that converts an archive. It must already have its own root. It can then
/// start no other process and open no socket, and it dies with its parent.
pub fn confine_converter(uid: u32) -> Result<()> {
    drop_root(uid)?;
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    // SAFETY: it takes only numbers. mkfs.erofs tries to make its file far longer than its limit,
    // and does without if that fails.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    Ok(seccompiler::apply_filter(&seccomp::for_converter()?)?)
}

fn drop_root(uid: u32) -> Result<()> {
    // A new session keeps Ctrl-C away from this process. The daemon gets it and then stops us.
    rustix::process::setsid()?;
    clear_bounding_set().context("dropping capabilities")?;
    become_user(uid).with_context(|| format!("switching to uid {uid}"))
}

/// Closes every inherited descriptor from `first` upward. Call it before this process has opened
/// anything.
pub fn close_from(first: u32) -> io::Result<()> {
    // SAFETY: no Rust value owns any of these descriptors yet.
    if unsafe { libc::syscall(libc::SYS_close_range, first, u32::MAX, 0) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

/// Gives this process a mount namespace of its own.
pub fn unshare_mounts() -> io::Result<()> {
    // SAFETY: only unsharing the table of descriptors could break another thread.
    Ok(unsafe { thread::unshare_unsafe(thread::UnshareFlags::NEWNS) }?)
}

pub fn limit(resource: Resource, max: u64) -> Result<()> {
    setrlimit(resource, Rlimit { current: Some(max), maximum: Some(max) })
        .with_context(|| format!("limiting {resource:?} to {max}"))
}

pub fn clear_bounding_set() -> io::Result<()> {
    for bit in 0..u64::BITS {
        match thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit))
        {
            // Past the last capability that this kernel has.
            Err(rustix::io::Errno::INVAL) => break,
            other => other?,
        }
    }
    Ok(())
}

/// Permanently drops root and all capabilities. `id` becomes both the uid and the gid.
pub fn become_user(id: u32) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw(id), Gid::from_raw(id));
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)?;
    let none = CapabilitySet::empty();
    thread::set_capabilities(
        None,
        thread::CapabilitySets { effective: none, permitted: none, inheritable: none },
    )?;
    Ok(thread::set_no_new_privs(true)?)
}

/// Restricts file access to the given paths. On a kernel without Landlock this does nothing, which
/// `sandboxd doctor` reports.
pub fn restrict_files(allowed: &[(&str, BitFlags<AccessFs>)]) -> Result<()> {
    let mut rules = Ruleset::default().handle_access(AccessFs::from_all(ABI::V5))?.create()?;
    for &(path, access) in allowed {
        rules = rules.add_rules(path_beneath_rules([path], access))?;
    }
    rules.restrict_self().map(drop).context("applying Landlock")
}
