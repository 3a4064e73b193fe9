//! Which nodes to offer a sandbox to, and in which order. Each node may still refuse it.

use sandboxd_snapshot::{Hypervisor, Manifest};
use sandboxd_store::NodeRecord;

/// A node this full is asked only after all others, whatever it holds.
const CROWDED_PERCENT: u32 = 75;
/// Loads are some seconds old, so small differences say nothing.
const LOAD_STEP_PERCENT: u32 = 10;

#[derive(Clone, Debug, Default)]
pub struct Preferences {
    /// The hypervisor that saved the memory to start from. With none, any node will do.
    pub saved_by: Option<Hypervisor>,
    /// The nodes that have its pages.
    pub replicas: Vec<String>,
    /// The node that asks, which saves a hop.
    pub here: String,
    /// Decides between equals, so that a burst is spread.
    pub salt: String,
}

fn is_open(node: &NodeRecord) -> bool {
    node.is_up && node.has_lease && node.report.is_ready && !node.is_draining
}

pub fn is_crowded(node: &NodeRecord) -> bool {
    node.report.load_percent >= CROWDED_PERCENT
}

fn lot(node: &NodeRecord, key: &str) -> [u8; 32] {
    blake3::hash(format!("{} {key}", node.name).as_bytes()).into()
}

/// Returns the nodes that can take the sandbox, best first.
pub fn rank<'a>(
    nodes: impl IntoIterator<Item = &'a NodeRecord>,
    preferences: &Preferences,
) -> Vec<&'a NodeRecord> {
    let fits = |node: &&NodeRecord| {
        preferences.saved_by.as_ref().is_none_or(|saved_by| {
            let machines = [&node.machine].into_iter().chain(&node.report.earlier_machines);
            let mut machines = machines.flat_map(|it| serde_json::from_value(it.clone()));
            machines.any(|it| saved_by.fits(&it).is_ok())
        })
    };
    // During an upgrade, an older node may be unable to open the sandbox's template.
    let is_current = |node: &&NodeRecord| node.report.template_format >= Manifest::FORMAT;
    let mut ranked: Vec<_> =
        nodes.into_iter().filter(|node| is_open(node)).filter(is_current).filter(fits).collect();
    ranked.sort_by_cached_key(|node| {
        let load = node.report.load_percent;
        (
            is_crowded(node),
            !preferences.replicas.contains(&node.name),
            load / LOAD_STEP_PERCENT,
            node.name != preferences.here,
            lot(node, &preferences.salt),
        )
    });
    ranked
}

/// An order on which all nodes agree, and which a node's coming or going changes for few keys.
pub fn by_key<'a>(
    nodes: impl IntoIterator<Item = &'a NodeRecord>,
    key: &str,
) -> Vec<&'a NodeRecord> {
    let mut ranked: Vec<_> = nodes.into_iter().filter(|node| is_open(node)).collect();
    ranked.sort_by_cached_key(|node| lot(node, key));
    ranked
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use sandboxd_store::Report;

    use super::*;

    fn machine(has_avx: bool) -> Hypervisor {
        Hypervisor {
            name: "qemu".into(),
            version: "10".into(),
            machine: "m".into(),
            kvm: true,
            cpu: Vec::from_iter(has_avx.then(|| "avx".into())),
            cpuid: Default::default(),
            patches: Vec::new(),
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn only_nodes_that_can_run_it_are_asked_and_holders_with_room_first(
            traits in prop::collection::vec((0..100_u32, any::<[bool; 3]>(), 0..9_u8), 0..9),
            needs_avx: bool,
        ) {
            let (mut nodes, mut able, mut preferences) = (Vec::new(), Vec::new(), Preferences::default());
            preferences.saved_by = Some(machine(needs_avx));
            for (number, (load_percent, [has_avx, holds, is_here], fault)) in traits.into_iter().enumerate() {
                let name = number.to_string();
                preferences.replicas.extend(holds.then(|| name.clone()));
                preferences.here = if is_here { name.clone() } else { preferences.here };
                able.extend((fault > 4 && (has_avx || !needs_avx)).then(|| name.clone()));
                let template_format = Manifest::FORMAT - u32::from(fault == 4);
                nodes.push(NodeRecord {
                    name,
                    machine: serde_json::to_value(machine(has_avx)).unwrap(),
                    report: Report { is_ready: fault != 0, load_percent, template_format, ..Report::default() },
                    is_up: fault != 1,
                    has_lease: fault != 2,
                    is_draining: fault == 3,
                    ..NodeRecord::default()
                });
            }
            let ranked = rank(&nodes, &preferences);
            let mut names: Vec<_> = ranked.iter().map(|node| node.name.clone()).collect();
            names.sort();
            prop_assert_eq!(names, able);
            let is_best = |node: &NodeRecord| {
                preferences.replicas.contains(&node.name) && node.report.load_percent < CROWDED_PERCENT
            };
            prop_assert!(ranked.is_sorted_by_key(|node| !is_best(node)));

            nodes.reverse();
            let mut order = by_key(&nodes, "key");
            if let Some((gone, rest)) = nodes.split_last() {
                order.retain(|node| node.name != gone.name);
                prop_assert_eq!(by_key(rest, "key"), order);
            }
        }
    }
}
