//! The system calls that a container may not make: those that manage a machine, and those with a
//! record of holes that few programs need.
//!
//! Calls that are newer than this list fail with ENOSYS, as do those of 32-bit programs. A filter
//! that named each allowed call would take milliseconds to load, at every restore.

use libc::*;
use seccompiler::{BpfProgram, sock_filter};

/// The last one that has been judged.
const NEWEST: c_long = SYS_fchmodat2;

#[rustfmt::skip]
const FORBIDDEN: &[c_long] = &[
    // Mounts and namespaces. `clone` can make none, since user namespaces are limited to zero.
    SYS_fsconfig, SYS_fsmount, SYS_fsopen, SYS_fspick, SYS_mount, SYS_mount_setattr,
    SYS_move_mount, SYS_open_by_handle_at, SYS_open_tree, SYS_pivot_root, SYS_setns, SYS_umount2,
    // The machine
    SYS_acct, SYS_clock_settime, SYS_delete_module, SYS_finit_module, SYS_init_module, SYS_ioperm,
    SYS_iopl, SYS_kexec_file_load, SYS_kexec_load, SYS_quotactl, SYS_quotactl_fd, SYS_reboot,
    SYS_settimeofday, SYS_swapoff, SYS_swapon, SYS_syslog, SYS_vhangup,
    // The kernel's interpreters, probes and shared tables
    SYS_bpf, SYS_fanotify_init, SYS_lookup_dcookie, SYS_migrate_pages, SYS_modify_ldt,
    SYS_move_pages, SYS_perf_event_open, SYS_sysfs, SYS_uselib, SYS_userfaultfd, SYS_ustat,
];

/// Programs do without these if the kernel seems to lack them.
#[rustfmt::skip]
const ABSENT: &[c_long] = &[
    SYS_add_key, SYS_io_uring_enter, SYS_io_uring_register, SYS_io_uring_setup, SYS_keyctl,
    SYS_request_key,
];

/// Any other would load a module of the host's on demand.
const SOCKET_FAMILIES: [c_int; 4] = [AF_UNIX, AF_INET, AF_INET6, AF_NETLINK];

// From linux/audit.h, and the offsets in `struct seccomp_data`.
const X86_64: u32 = 0xC000_003E;
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const FIRST_ARGUMENT: u32 = 16;

pub fn compile() -> BpfProgram {
    let step = |code: u32, k, jt, jf| sock_filter {
        code: code.try_into().expect("an opcode has 16 bits"),
        jt,
        jf,
        k,
    };
    let load = |offset| step(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0);
    let answer = |action| step(BPF_RET, action, 0, 0);
    let fail = |errno: c_int| answer(SECCOMP_RET_ERRNO | errno.cast_unsigned());
    // The next step is taken only if the test holds, or only if it does not.
    let when = |test, value| step(BPF_JMP | test, value, 0, 1);
    let unless = |test, value| step(BPF_JMP | test, value, 1, 0);
    let number = |call: c_long| u32::try_from(call).expect("a call's number is small");

    let mut program = vec![load(ARCHITECTURE), unless(BPF_JEQ, X86_64), fail(ENOSYS)];
    program.extend([load(NUMBER), when(BPF_JGT, number(NEWEST)), fail(ENOSYS)]);
    for (calls, errno) in [(FORBIDDEN, EPERM), (ABSENT, ENOSYS)] {
        program.extend(calls.iter().flat_map(|&call| [when(BPF_JEQ, number(call)), fail(errno)]));
    }
    program.push(step(BPF_JMP | BPF_JEQ, number(SYS_socketpair), 2, 0));
    program.extend([unless(BPF_JEQ, number(SYS_socket)), answer(SECCOMP_RET_ALLOW)]);
    program.push(load(FIRST_ARGUMENT));
    for family in SOCKET_FAMILIES {
        program.extend([when(BPF_JEQ, family.cast_unsigned()), answer(SECCOMP_RET_ALLOW)]);
    }
    program.push(fail(EAFNOSUPPORT));
    program
}
