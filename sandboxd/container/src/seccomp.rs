//! The system calls that a container may not make: those that administer the machine, and those
//! with a history of vulnerabilities that few programs need.
//!
//! Calls that are newer than this list fail with ENOSYS, as do those of 32-bit programs. A filter
//! that named each allowed call would take milliseconds to load, at every restore.

use libc::*;
use seccompiler::{BpfProgram, sock_filter};

/// The newest system call that has been reviewed for these lists.
const NEWEST: c_long = SYS_fchmodat2;

/// Only Buildah may mount. It runs a Dockerfile's commands without `CAP_SYS_ADMIN`, so they can't.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mounting {
    Allowed,
    Forbidden,
}

#[rustfmt::skip]
const MOUNTS: &[c_long] = &[
    SYS_fsconfig, SYS_fsmount, SYS_fsopen, SYS_fspick, SYS_mount, SYS_mount_setattr,
    SYS_move_mount, SYS_open_tree, SYS_pivot_root, SYS_umount2,
];

#[rustfmt::skip]
const FORBIDDEN: &[c_long] = &[
    // Ways out of namespaces. `clone` can make none, since user namespaces are limited to zero.
    SYS_open_by_handle_at, SYS_setns,
    // The machine
    SYS_acct, SYS_clock_settime, SYS_delete_module, SYS_finit_module, SYS_init_module, SYS_ioperm,
    SYS_iopl, SYS_kexec_file_load, SYS_kexec_load, SYS_quotactl, SYS_quotactl_fd, SYS_reboot,
    SYS_settimeofday, SYS_swapoff, SYS_swapon, SYS_syslog, SYS_vhangup,
    // The kernel's interpreters, probes and shared tables
    SYS_bpf, SYS_fanotify_init, SYS_lookup_dcookie, SYS_migrate_pages, SYS_modify_ldt,
    SYS_move_pages, SYS_perf_event_open, SYS_sysfs, SYS_uselib, SYS_userfaultfd, SYS_ustat,
];

/// These fail with ENOSYS, because programs fall back when the kernel seems to lack them.
#[rustfmt::skip]
const ABSENT: &[c_long] = &[
    SYS_add_key, SYS_io_setup, SYS_io_uring_enter, SYS_io_uring_register, SYS_io_uring_setup,
    SYS_keyctl, SYS_request_key,
];

/// The allowed socket families, with their types and protocols. Any other could make the host load
/// a kernel module.
const SOCKETS: [(c_int, &[c_int], &[c_int]); 4] = [
    (AF_UNIX, &[SOCK_STREAM, SOCK_DGRAM, SOCK_SEQPACKET], &[0, PF_UNIX]),
    (AF_INET, IP_TYPES, &[0, IPPROTO_TCP, IPPROTO_UDP, IPPROTO_ICMP]),
    (AF_INET6, IP_TYPES, &[0, IPPROTO_TCP, IPPROTO_UDP, IPPROTO_ICMPV6]),
    (
        AF_NETLINK,
        &[SOCK_DGRAM, SOCK_RAW],
        &[NETLINK_ROUTE, NETLINK_SOCK_DIAG, NETLINK_KOBJECT_UEVENT],
    ),
];
const IP_TYPES: &[c_int] = &[SOCK_STREAM, SOCK_DGRAM, SOCK_RAW];

// From linux/audit.h, and the offsets in `struct seccomp_data`.
const X86_64: u32 = 0xC000_003E;
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const ARGUMENTS: [u32; 3] = [16, 24, 32];

pub fn compile(mounting: Mounting) -> BpfProgram {
    let step = |code: u32, k, jt, jf| sock_filter {
        code: code.try_into().expect("an opcode has 16 bits"),
        jt,
        jf,
        k,
    };
    let load = |offset| step(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0);
    let answer = |action| step(BPF_RET, action, 0, 0);
    let fail = |errno: c_int| answer(SECCOMP_RET_ERRNO | errno.cast_unsigned());
    // `when` runs the next instruction only if the test holds, and `unless` only if it fails.
    let when = |test, value| step(BPF_JMP | test, value, 0, 1);
    let unless = |test, value| step(BPF_JMP | test, value, 1, 0);
    let number = |call: c_long| u32::try_from(call).expect("a call's number is small");

    let skip = |steps: usize| u8::try_from(steps).expect("a jump is short");
    let allow = || answer(SECCOMP_RET_ALLOW);
    // Runs `steps`, which must end in a return, only if the loaded value equals `value`.
    let case = |value, steps: BpfProgram| {
        [vec![step(BPF_JMP | BPF_JEQ, value, 0, skip(steps.len()))], steps].concat()
    };
    let require_one_of = |values: &[c_int], errno| {
        let test = |(index, value): (usize, &c_int)| {
            step(BPF_JMP | BPF_JEQ, value.cast_unsigned(), skip(values.len() - index), 0)
        };
        values.iter().enumerate().map(test).chain([fail(errno)]).collect::<BpfProgram>()
    };

    let mut program = vec![load(ARCHITECTURE), unless(BPF_JEQ, X86_64), fail(ENOSYS)];
    program.extend([load(NUMBER), when(BPF_JGT, number(NEWEST)), fail(ENOSYS)]);
    // Setting a terminal's line discipline can load a kernel module too.
    let set_discipline = u32::try_from(TIOCSETD).expect("a request has 32 bits");
    let ioctl = vec![load(ARGUMENTS[1]), when(BPF_JEQ, set_discipline), fail(EPERM), allow()];
    program.extend(case(number(SYS_ioctl), ioctl));
    let mounts = if mounting == Mounting::Forbidden { MOUNTS } else { &[] };
    for (calls, errno) in [(mounts, EPERM), (FORBIDDEN, EPERM), (ABSENT, ENOSYS)] {
        program.extend(calls.iter().flat_map(|&call| [when(BPF_JEQ, number(call)), fail(errno)]));
    }
    program.push(step(BPF_JMP | BPF_JEQ, number(SYS_socketpair), 2, 0));
    program.extend([unless(BPF_JEQ, number(SYS_socket)), allow(), load(ARGUMENTS[0])]);
    let no_flags = !(SOCK_CLOEXEC | SOCK_NONBLOCK).cast_unsigned();
    for (family, types, protocols) in SOCKETS {
        let steps = [
            vec![load(ARGUMENTS[1]), step(BPF_ALU | BPF_AND | BPF_K, no_flags, 0, 0)],
            require_one_of(types, ESOCKTNOSUPPORT),
            vec![load(ARGUMENTS[2])],
            require_one_of(protocols, EPROTONOSUPPORT),
            vec![allow()],
        ];
        program.extend(case(family.cast_unsigned(), steps.concat()));
    }
    program.push(fail(EAFNOSUPPORT));
    program
}
