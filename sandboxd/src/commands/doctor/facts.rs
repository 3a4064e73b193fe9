//! What a reader of the report needs to know of the host. It has no name, address or key.

use std::fs;

use serde_json::{Value, json};

use crate::config::Config;

pub fn of_host(config: &Config) -> Value {
    let read = |path: &str| fs::read_to_string(path).ok().map(|text| text.trim().to_owned());
    let field = |path: &str, name: &str, separator: char| {
        let text = read(path)?;
        let mut pairs = text.lines().filter_map(|line| line.split_once(separator));
        let (_, value) = pairs.find(|(key, _)| key.trim().ends_with(name))?;
        Some(value.trim().trim_matches('"').to_owned())
    };
    let nodes = fs::read_dir("/sys/devices/system/node").into_iter().flatten().flatten();
    // CXL memory is a node with no CPUs.
    let nodes = nodes.filter_map(|node| {
        let folder = node.path().display().to_string();
        let memory = field(&format!("{folder}/meminfo"), "MemTotal", ':')?;
        Some(json!({"name": node.file_name().to_str(), "cpus": read(&format!("{folder}/cpulist")), "memory": memory}))
    });
    let tiers = config
        .pool
        .tiers
        .iter()
        .map(|it| json!({"kind": it.kind, "node": it.node, "size_mib": it.size_mib}));
    let flags = field("/proc/cpuinfo", "flags", ':').unwrap_or_default();
    json!({
        "system": field("/etc/os-release", "PRETTY_NAME", '='),
        "kernel": read("/proc/sys/kernel/osrelease"),
        "cpu": field("/proc/cpuinfo", "model name", ':'),
        "cpus": std::thread::available_parallelism().ok(),
        "is_itself_a_vm": flags.split(' ').any(|flag| flag == "hypervisor"),
        "governor": read("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor"),
        "memory": field("/proc/meminfo", "MemTotal", ':'),
        "swap": field("/proc/meminfo", "SwapTotal", ':'),
        "numa_nodes": nodes.collect::<Vec<_>>(),
        "numa_balancing": read("/proc/sys/kernel/numa_balancing"),
        "transparent_huge_pages": read("/sys/kernel/mm/transparent_hugepage/enabled"),
        "settings": {
            "restore": config.start.restore,
            "root": config.start.root,
            "prefetch": config.start.prefetch,
            "standbys": config.start.standbys,
            "spare_slots": config.start.spare_slots,
            "concurrent_starts": config.limits.concurrent_starts,
            "tiers": tiers.collect::<Vec<_>>(),
        },
    })
}
