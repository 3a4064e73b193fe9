//! The system calls that a jailed process may make. Any other fails with ENOSYS, as on an old
//! kernel. That makes libraries fall back from `clone3` and io_uring, whose arguments a filter
//! can't inspect, to calls such as `clone`, whose flags it can.
//!
//! Both hypervisors add narrower filters of their own. This filter allows all that Cloud
//! Hypervisor's filters allow, for glibc and for musl, except the calls for features that we never
//! use: named sockets (`bind`, `connect`), a terminal (`kill`, `wait4`, `setsid`, `getpgid`,
//! `getpgrp`, `close_range`), CPU and memory placement (`mbind`, `sched_setaffinity`), its own
//! Landlock, `io_cancel`, and `userfaultfd`, for which it uses the device instead.

use std::collections::BTreeMap;

use anyhow::Result;
use libc::*;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};

#[rustfmt::skip]
const COMMON: &[c_long] = &[
    // Memory
    SYS_brk, SYS_madvise, SYS_mmap, SYS_mprotect, SYS_mremap, SYS_munmap,
    // Threads and signals
    SYS_exit, SYS_exit_group, SYS_futex, SYS_getpid, SYS_gettid, SYS_prctl, SYS_restart_syscall,
    SYS_rseq, SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sched_getaffinity,
    SYS_sched_yield, SYS_set_robust_list, SYS_sigaltstack, SYS_tgkill,
    // Time and randomness
    SYS_clock_getres, SYS_clock_gettime, SYS_clock_nanosleep, SYS_getrandom, SYS_gettimeofday,
    SYS_nanosleep,
    // Descriptors
    SYS_close, SYS_dup, SYS_dup2, SYS_dup3, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait,
    SYS_epoll_wait, SYS_eventfd2, SYS_fcntl, SYS_fstat, SYS_ioctl, SYS_lseek, SYS_newfstatat,
    SYS_openat, SYS_pipe2, SYS_poll, SYS_ppoll, SYS_read, SYS_readv, SYS_statx, SYS_uname,
    SYS_write, SYS_writev,
    // Sockets that are already open
    SYS_accept, SYS_accept4, SYS_getpeername, SYS_getsockname, SYS_getsockopt, SYS_listen,
    SYS_recvfrom, SYS_recvmsg, SYS_sendmsg, SYS_sendto, SYS_setsockopt, SYS_shutdown,
    SYS_socketpair,
];

#[rustfmt::skip]
const VMM: &[c_long] = &[
    // Starting up, and confining itself further
    SYS_access, SYS_arch_prctl, SYS_execve, SYS_getcwd, SYS_getegid, SYS_geteuid, SYS_getgid,
    SYS_getuid, SYS_prlimit64, SYS_readlink, SYS_seccomp, SYS_set_tid_address, SYS_sysinfo,
    SYS_umask,
    // vCPUs and timers
    SYS_membarrier, SYS_memfd_create, SYS_rt_sigpending, SYS_rt_sigtimedwait, SYS_signalfd4,
    SYS_timerfd_create, SYS_timerfd_gettime, SYS_timerfd_settime,
    // Disks and snapshots
    SYS_fadvise64, SYS_fallocate, SYS_fdatasync, SYS_fstatfs, SYS_fsync, SYS_ftruncate,
    SYS_getdents64, SYS_io_destroy, SYS_io_getevents, SYS_io_setup, SYS_io_submit, SYS_msync,
    SYS_pread64, SYS_preadv, SYS_pwrite64, SYS_pwritev, SYS_statfs,
    // Calls that musl makes and glibc doesn't. Cloud Hypervisor's releases link to musl.
    SYS_lstat, SYS_open, SYS_pipe, SYS_preadv2, SYS_pwritev2, SYS_stat, SYS_tkill, SYS_unlink,
];

/// Calls that a healthy VMM tries, is refused, and works without.
pub const PROBED: &[c_long] = &[SYS_clone3, SYS_get_mempolicy, SYS_io_uring_setup];

const SERVICE: &[c_long] = &[SYS_bind, SYS_connect];

#[rustfmt::skip]
const PAGER: &[c_long] = &[
    SYS_access, SYS_fsync, SYS_ftruncate, SYS_getdents64, SYS_geteuid, SYS_getuid, SYS_pread64,
    SYS_prlimit64, SYS_pwrite64, SYS_readlink, SYS_rename, SYS_sendmmsg,
];

#[rustfmt::skip]
const FILE_SERVER: &[c_long] = &[
    SYS_fchmodat, SYS_fgetxattr, SYS_flock, SYS_fsetxattr, SYS_fstatfs, SYS_fsync, SYS_ftruncate,
    SYS_getdents64, SYS_getxattr, SYS_linkat, SYS_mkdirat, SYS_mknodat, SYS_openat2, SYS_pread64,
    SYS_pwritev2, SYS_readlinkat, SYS_renameat, SYS_renameat2, SYS_setxattr, SYS_symlinkat,
    SYS_unlinkat, SYS_utimensat,
];

#[rustfmt::skip]
const CONVERTER: &[c_long] = &[
    SYS_access, SYS_arch_prctl, SYS_execve, SYS_fadvise64, SYS_fallocate, SYS_fchmod, SYS_fstatfs,
    SYS_fsync, SYS_ftruncate, SYS_getcwd, SYS_getegid, SYS_geteuid, SYS_getgid, SYS_getuid, SYS_linkat,
    SYS_mkdir, SYS_pread64, SYS_prlimit64, SYS_pwrite64, SYS_pwritev, SYS_readlink, SYS_set_tid_address,
    SYS_symlink, SYS_umask, SYS_unlink,
];

/// A VMM can't open a socket to any network, so it can send only what its guest can.
pub fn for_vmm() -> Result<BpfProgram> {
    compile(VMM, &[AF_UNIX])
}

/// Makes `fallocate` succeed without punching a hole of 2 MiB or more.
///
/// When a guest reports free pages, Cloud Hypervisor punches them out of the memory file, and
/// discards its own copies only if that has worked. A clone's file is read-only and must stay
/// whole. Reports cover at least 2 MiB, whereas a qcow2 disk punches single clusters.
pub fn ignoring_large_holes() -> Result<BpfProgram> {
    let punch = (FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE).cast_unsigned().into();
    let rule = SeccompRule::new(vec![
        SeccompCondition::new(1, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, punch)?,
        SeccompCondition::new(3, SeccompCmpArgLen::Qword, SeccompCmpOp::Ge, 2 << 20)?,
    ])?;
    let (rules, succeed) = ([(SYS_fallocate, vec![rule])].into(), SeccompAction::Errno(0));
    Ok(SeccompFilter::new(rules, SeccompAction::Allow, succeed, TargetArch::x86_64)?.try_into()?)
}

pub fn for_service() -> Result<BpfProgram> {
    compile(SERVICE, &[AF_INET, AF_INET6, AF_NETLINK])
}

pub fn for_pager() -> Result<BpfProgram> {
    compile(&[SERVICE, PAGER].concat(), &[AF_INET, AF_INET6, AF_NETLINK])
}

pub fn for_file_server() -> Result<BpfProgram> {
    compile(FILE_SERVER, &[])
}

pub fn for_converter() -> Result<BpfProgram> {
    compile(CONVERTER, &[])
}

fn compile(extra: &[c_long], socket_families: &[c_int]) -> Result<BpfProgram> {
    let first_argument = |test, value: c_int| {
        let condition =
            SeccompCondition::new(0, SeccompCmpArgLen::Dword, test, value.cast_unsigned().into())?;
        SeccompRule::new(vec![condition])
    };
    let mut rules: BTreeMap<_, _> =
        COMMON.iter().chain(extra).map(|&call| (call, Vec::new())).collect();
    let families = socket_families.iter().map(|&family| first_argument(SeccompCmpOp::Eq, family));
    // With no rule, the call would be allowed whatever its arguments.
    if !socket_families.is_empty() {
        rules.insert(SYS_socket, families.collect::<Result<_, _>>()?);
    }
    // `clone` may create only threads, and no new namespace.
    let namespaces = CLONE_NEWCGROUP
        | CLONE_NEWIPC
        | CLONE_NEWNET
        | CLONE_NEWNS
        | CLONE_NEWPID
        | CLONE_NEWUSER
        | CLONE_NEWUTS;
    let mask = SeccompCmpOp::MaskedEq((namespaces | CLONE_THREAD).cast_unsigned().into());
    rules.insert(SYS_clone, vec![first_argument(mask, CLONE_THREAD)?]);

    let refuse = SeccompAction::Errno(ENOSYS.cast_unsigned());
    Ok(SeccompFilter::new(rules, refuse, SeccompAction::Allow, TargetArch::x86_64)?.try_into()?)
}
