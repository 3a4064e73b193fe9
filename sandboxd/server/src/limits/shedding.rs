//! Chooses which connections to close when they hold too much. It does no I/O.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use super::accounts::Account;
use super::settings::Capacity;

/// A connection that holds less has no data backed up.
const BACKLOG_BYTES: usize = 384 << 10;
const STALLED_AFTER: Duration = Duration::from_secs(1);

/// What one connection holds.
#[derive(Clone, Debug)]
pub struct Usage {
    pub owner: Arc<Account>,
    pub bytes: usize,
    pub open_requests: usize,
    /// The time since a byte last passed.
    pub silence: Duration,
}

impl Usage {
    /// Its own, and one towards a sandbox for each request.
    fn sockets(&self) -> usize {
        1 + self.open_requests
    }
}

/// Returns the index of each connection to close, with the setting that calls for it.
pub fn choose(usage: &[Usage], capacity: &Capacity) -> Vec<(usize, &'static str)> {
    let mut choice = Choice { usage, closed: vec![None; usage.len()] };
    let is_anonymous = |it: &Usage| it.owner.is_anonymous();
    let is_client = |it: &Usage| *it.owner != Account::Nodes;
    let idle_first = |it: &Usage| (it.open_requests > 0, Reverse(it.silence));
    let stalled_first =
        |it: &Usage| (it.bytes < BACKLOG_BYTES, it.silence < STALLED_AFTER, Reverse(it.bytes));

    if choice.left(is_anonymous).count() > capacity.connections_per_address {
        for group in choice.groups(is_anonymous, idle_first) {
            for &index in group.iter().skip(capacity.connections_per_address) {
                choice.closed[index] = Some("connections_per_address");
            }
        }
    }
    // Strangers go first, however many addresses they have. But a new connection is a stranger's
    // until its first request, so they always keep a share.
    let known: usize = choice.left(|it| !is_anonymous(it)).map(|it| usage[it].sockets()).sum();
    let share = capacity.sockets.saturating_sub(known).max(capacity.sockets / 4);
    choice.trim(is_anonymous, Usage::sockets, share, idle_first, "connections");
    choice.trim(is_anonymous, |it| it.bytes, capacity.anonymous_bytes, stalled_first, "buffer_mib");
    choice.trim(is_client, Usage::sockets, capacity.sockets, idle_first, "connections");
    choice.trim(is_client, |it| it.bytes, capacity.bytes, stalled_first, "buffer_mib");
    choice.closed.into_iter().enumerate().filter_map(|(index, why)| Some((index, why?))).collect()
}

struct Choice<'a> {
    usage: &'a [Usage],
    closed: Vec<Option<&'static str>>,
}

impl Choice<'_> {
    fn left(&self, counts: impl Fn(&Usage) -> bool) -> impl Iterator<Item = usize> {
        (0..self.usage.len())
            .filter(move |&it| self.closed[it].is_none() && counts(&self.usage[it]))
    }

    /// Each account's connections, with the one to close first at the end.
    fn groups<K: Ord>(
        &self,
        counts: impl Fn(&Usage) -> bool,
        order: impl Fn(&Usage) -> K,
    ) -> Vec<Vec<usize>> {
        let mut indexes: Vec<_> = self.left(counts).collect();
        indexes.sort_by_key(|&index| Reverse(order(&self.usage[index])));
        let mut groups: HashMap<&Account, Vec<usize>> = HashMap::new();
        for index in indexes {
            groups.entry(&self.usage[index].owner).or_default().push(index);
        }
        groups.into_values().collect()
    }

    /// Closes connections, each time of the account that weighs most, until the rest are in limit.
    fn trim<K: Ord>(
        &mut self,
        counts: impl Fn(&Usage) -> bool,
        weight: impl Fn(&Usage) -> usize,
        limit: usize,
        order: impl Fn(&Usage) -> K,
        setting: &'static str,
    ) {
        let usage = self.usage;
        let weight = |index: usize| weight(&usage[index]);
        let mut total: usize = self.left(&counts).map(weight).sum();
        if total <= limit {
            return;
        }
        let weigh = |group: Vec<usize>| (group.iter().copied().map(weight).sum::<usize>(), group);
        let mut groups: BinaryHeap<_> = self.groups(counts, order).into_iter().map(weigh).collect();
        while total > limit
            && let Some((held, mut group)) = groups.pop()
            && let Some(index) = group.pop()
        {
            self.closed[index] = Some(setting);
            total -= weight(index);
            groups.push((held - weight(index), group));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const CAPACITY: Capacity = Capacity {
        bytes: 16 << 20,
        anonymous_bytes: 4 << 20,
        sockets: 80,
        connections_per_address: 10,
        open_requests: 26,
        head_timeout: Duration::ZERO,
    };

    fn connection(owner: Account, kib: usize, open_requests: usize, seconds: u64) -> Usage {
        let silence = Duration::from_secs(seconds);
        Usage { owner: owner.into(), bytes: kib << 10, open_requests, silence }
    }

    fn flood() -> impl Strategy<Value = Vec<Usage>> {
        let owner = prop_oneof![
            (0..2_u8).prop_map(|it| Account::Key(it.to_string())),
            (0..8_u32).prop_map(|it| Account::Address(Ipv4Addr::from_bits(it).into())),
        ];
        let one = (owner, 1..2000_usize, 0..3_usize, 0..5_u64);
        prop::collection::vec(one.prop_map(|(a, b, c, d)| connection(a, b, c, d)), 0..200)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn what_is_left_is_within_the_limits_and_a_modest_key_loses_nothing(mut usage in flood()) {
            let flooders = usage.len();
            usage.extend([0, 1, 1].map(|open| connection(Account::Key("a".into()), 700, open, 99)));
            let closed: Vec<_> = choose(&usage, &CAPACITY).into_iter().map(|it| it.0).collect();
            prop_assert!(closed.iter().all(|&index| index < flooders));

            let left = (0..usage.len()).filter(|it| !closed.contains(it));
            let left: Vec<_> = left.map(|it| usage[it].clone()).collect();
            let anonymous = || left.iter().filter(|it| it.owner.is_anonymous());
            prop_assert!(left.iter().map(|it| it.bytes).sum::<usize>() <= CAPACITY.bytes);
            prop_assert!(left.iter().map(Usage::sockets).sum::<usize>() <= CAPACITY.sockets);
            prop_assert!(anonymous().map(|it| it.bytes).sum::<usize>() <= CAPACITY.anonymous_bytes);
            for one in anonymous() {
                prop_assert!(anonymous().filter(|it| it.owner == one.owner).count() <= 10);
            }
            prop_assert_eq!(choose(&left, &CAPACITY), []);
        }
    }

    #[test]
    fn a_stalled_stream_goes_before_a_larger_one_that_moves_and_before_a_quiet_one() {
        let stream = |kib, seconds| connection(Account::Key("a".into()), kib, 1, seconds);
        let usage = [stream(64, 99), stream(16_000, 0), stream(900, 5)];
        assert_eq!(choose(&usage, &CAPACITY), [(2, "buffer_mib")]);
    }

    #[test]
    fn an_address_loses_its_oldest_idle_connection() {
        let address = Account::Address(Ipv4Addr::LOCALHOST.into());
        let mut usage: Vec<_> = (0..10).map(|age| connection(address.clone(), 4, 0, age)).collect();
        usage.push(connection(address, 4, 1, 99));
        assert_eq!(choose(&usage, &CAPACITY), [(9, "connections_per_address")]);
    }
}
