//! Changes to the calling thread: its namespaces, its file system ids and its memory policy.

use std::io;

use rustix::thread::UnshareFlags;

use crate::check;

/// Calls `unshare`. Refuses `FILES`, which would let other threads' descriptors dangle.
pub fn unshare(flags: UnshareFlags) -> io::Result<()> {
    if flags.contains(UnshareFlags::FILES) {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    // SAFETY: only unsharing the descriptor table can break Rust's assumptions.
    Ok(unsafe { rustix::thread::unshare_unsafe(flags) }?)
}

/// Sets both the file system uid and gid to `id`. The kernel reports no failure, and drops the
/// file-related capabilities when the uid changes from root.
pub fn set_filesystem_ids(id: u32) {
    // SAFETY: it takes only a number.
    unsafe { libc::setfsgid(id) };
    // SAFETY: it takes only a number.
    unsafe { libc::setfsuid(id) };
}

/// Makes this thread allocate memory only on the given NUMA node.
pub fn bind_memory_to_node(node: u8) -> io::Result<()> {
    let mut nodes = [0_u64; 5];
    nodes[usize::from(node / 64)] = 1 << (node % 64);
    // SAFETY: the kernel reads at most the stated number of bits, all of which `nodes` has.
    let result = unsafe {
        libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_BIND, nodes.as_ptr(), nodes.len() * 64)
    };
    check(result).map(drop)
}
