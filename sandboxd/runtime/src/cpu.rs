//! What this host's CPU offers a guest.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use kvm_bindings::{KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2};
use kvm_ioctls::Kvm;
use procfs::{CpuInfo, Current};

/// The CPUID registers whose bits are feature flags, as leaf, subleaf and register name.
const FEATURE_REGISTERS: [(u32, u32, &str); 12] = [
    (1, 0, "ecx"),
    (1, 0, "edx"),
    (7, 0, "ebx"),
    (7, 0, "ecx"),
    (7, 0, "edx"),
    (7, 1, "eax"),
    (7, 1, "edx"),
    (0xd, 0, "eax"),
    (0xd, 1, "eax"),
    (0x8000_0001, 0, "ecx"),
    (0x8000_0001, 0, "edx"),
    (0x8000_0008, 0, "ebx"),
];
const VMX: u32 = 1 << 5;
const SVM: u32 = 1 << 2;

/// The CPU's features, in the form that [`sandboxd_snapshot::Hypervisor`] records.
#[derive(Clone, Debug, Default)]
pub(crate) struct Cpu {
    pub flags: Vec<String>,
    pub cpuid: BTreeMap<String, u32>,
}

impl Cpu {
    /// The features that a guest gets under KVM. Both hypervisors pass on all that KVM supports,
    /// except nested virtualization.
    pub fn under_kvm() -> Result<Self> {
        let supported = Kvm::new().and_then(|kvm| kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES));
        let supported = supported.context("asking KVM for its CPU features")?;
        let read = |(leaf, subleaf, register): (u32, u32, &str)| {
            let is_wanted = |it: &&kvm_cpuid_entry2| (it.function, it.index) == (leaf, subleaf);
            let entry = supported.as_slice().iter().find(is_wanted)?;
            let bits = match (leaf, register) {
                (1, "ecx") => entry.ecx & !VMX,
                (0x8000_0001, "ecx") => entry.ecx & !SVM,
                (_, "eax") => entry.eax,
                (_, "ebx") => entry.ebx,
                (_, "ecx") => entry.ecx,
                _ => entry.edx,
            };
            Some((format!("{leaf:x}.{subleaf}.{register}"), bits))
        };
        Ok(Self {
            flags: flags()?,
            cpuid: FEATURE_REGISTERS.into_iter().filter_map(read).collect(),
        })
    }
}

pub(crate) fn flags() -> Result<Vec<String>> {
    let info = CpuInfo::current()?;
    let flags = info.flags(0).context("/proc/cpuinfo lists no flags")?;
    let mut flags: Vec<_> = flags.into_iter().map(str::to_owned).collect();
    flags.sort();
    Ok(flags)
}
