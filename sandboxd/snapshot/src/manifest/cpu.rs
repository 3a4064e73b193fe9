//! Which CPU features a snapshot needs of the host that restores it.

use super::Hypervisor;

/// Of the flags in `/proc/cpuinfo`, these name instructions and processor modes that a saved guest
/// or process may be using. The rest, such as mitigations and power management, come and go with
/// the host's kernel and microcode.
#[rustfmt::skip]
const FLAGS: &[&str] = &[
    "3dnowprefetch", "abm", "adx", "aes", "bmi1", "bmi2", "clflushopt", "clwb", "clzero", "cx16",
    "f16c", "fma", "fma4", "fsgsbase", "gfni", "invpcid", "la57", "lahf_lm", "movbe", "movdir64b",
    "movdiri", "pcid", "pclmulqdq", "pdpe1gb", "pku", "pni", "popcnt", "rdpid", "rdrand", "rdseed",
    "rdtscp", "rtm", "serialize", "sha_ni", "smap", "smep", "ssse3", "tbm", "umip", "vaes",
    "vpclmulqdq", "waitpkg", "xgetbv1", "xop",
];
const FLAG_FAMILIES: &[&str] = &["amx", "avx", "sse", "xsave"];

/// Lists the features that `saved` had and `here` lacks. Containers and snapshots from the first
/// release record no CPUID, so for those the host's flags are compared.
pub(super) fn missing(saved: &Hypervisor, here: &Hypervisor) -> Vec<String> {
    if saved.cpuid.is_empty() || here.cpuid.is_empty() {
        let matters = |flag: &str| {
            saved.is_emulated()
                || FLAGS.contains(&flag)
                || FLAG_FAMILIES.iter().any(|family| flag.starts_with(family))
        };
        let flags = saved.cpu.iter().filter(|flag| matters(flag) && !here.cpu.contains(flag));
        return flags.cloned().collect();
    }
    let lacking = saved.cpuid.iter().flat_map(|(register, bits)| {
        let lacking = bits & !here.cpuid.get(register).unwrap_or(&0);
        let bits = (0..u32::BITS).filter(move |bit| lacking >> bit & 1 == 1);
        bits.map(move |bit| format!("CPUID {register} bit {bit}"))
    });
    lacking.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(flags: &str, features: Option<u32>) -> Hypervisor {
        Hypervisor {
            name: "cloud-hypervisor".into(),
            version: "53.0".into(),
            machine: "x86_64/1".into(),
            kvm: true,
            cpu: flags.split(' ').map(Into::into).collect(),
            cpuid: features.map(|bits| ("7.0.ebx".into(), bits)).into_iter().collect(),
            patches: Vec::new(),
        }
    }

    #[test]
    fn only_what_the_guest_saw_counts() {
        let saved = host("avx2 rtm pti", Some(0b101));
        assert!(missing(&saved, &host("avx2", Some(0b111))).is_empty());
        assert_eq!(missing(&saved, &host("avx2 rtm pti", Some(0b011))), ["CPUID 7.0.ebx bit 2"]);
    }

    #[test]
    fn without_cpuid_a_new_kernel_or_microcode_strands_nothing() {
        // Linux 6.6 dropped the second flag, and the next two depend on its mitigations.
        let saved = host("avx2 invpcid_single pti ibrs_enhanced rtm", None);
        assert!(missing(&saved, &host("avx2 rtm md_clear", Some(1))).is_empty());
        assert_eq!(missing(&saved, &host("pti", Some(1))), ["avx2", "rtm"]);
    }
}
