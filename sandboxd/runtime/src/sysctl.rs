//! Settings of the host's kernel under which memory can't be saved, or can't be restored.

use std::fs;

const PTRACE_SCOPE: &str = "/proc/sys/kernel/yama/ptrace_scope";
const LEASES: &str = "/proc/sys/fs/leases-enable";
const SHMEM_HUGE_PAGES: &str = "/sys/kernel/mm/transparent_hugepage/shmem_enabled";

/// A snapshot reads a guest's pages from its VMM's process, and CRIU traces a container's.
pub fn check_ptrace_scope() -> Result<(), String> {
    match fs::read_to_string(PTRACE_SCOPE).unwrap_or_default().trim() {
        "3" => Err("kernel.yama.ptrace_scope=3 keeps even root from reading a sandbox's memory; \
                    set it to 2 or less, which takes a reboot"
            .into()),
        _ => Ok(()),
    }
}

/// A file lease holds Cloud Hypervisor while a snapshot's pages are mapped.
pub fn has_leases() -> bool {
    fs::read_to_string(LEASES).is_ok_and(|setting| setting.trim() != "0")
}

/// Cloud Hypervisor copies a snapshot's pages from a tmpfs, and skips the holes between them. Huge
/// pages would fill those with zeros, which would then replace the guest's memory.
pub fn check_shmem_huge_pages() -> Result<(), String> {
    match fs::read_to_string(SHMEM_HUGE_PAGES).unwrap_or_default().contains("[force]") {
        true => Err(format!(
            "with shmem_enabled=force, a snapshot would be restored wrongly; write any other \
             value, such as `never`, to {SHMEM_HUGE_PAGES}"
        )),
        false => Ok(()),
    }
}
