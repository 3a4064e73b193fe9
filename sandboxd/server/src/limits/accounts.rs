//! Who pays for a request, and what each payer has left.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sandboxd_common::Metrics;
use sandboxd_store::TeamId;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::rate::Rate;
use super::settings::ClientLimits;
use crate::error::ApiError;

/// Past this many accounts, all new addresses share one.
const MAX_ACCOUNTS: usize = 16_384;
const PURGE_INTERVAL: Duration = Duration::from_secs(2);
pub const TURNS: usize = 8;
const ROOM_BYTES: usize = 8 << 20;
/// A client with no HTTP/2 makes a handshake for each of its streams.
const HANDSHAKES_PER_REQUEST: u32 = 4;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Account {
    /// Calls to the API with the key that has this hash.
    Key(String),
    /// Requests that carry a token of one of the team's sandboxes, volumes or uploads.
    Team(TeamId),
    /// Requests that only name one of the team's sandboxes, as a stranger's may.
    Visitors(TeamId),
    /// The same, for one sandbox. They are charged to both.
    VisitorsOf(String),
    /// All other requests from an address.
    Address(IpAddr),
    /// Signed URLs that name no sandbox.
    Signatures(IpAddr),
    Handshakes(IpAddr),
    /// Other nodes of the cluster, which have no limits.
    Nodes,
}

impl Account {
    /// One machine may have a whole /64 of IPv6.
    pub fn network_of(address: IpAddr) -> IpAddr {
        match address.to_canonical() {
            IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
            address => address,
        }
    }

    pub fn is_anonymous(&self) -> bool {
        matches!(self, Self::Address(_) | Self::Signatures(_) | Self::Handshakes(_))
    }

    fn payer(&self) -> &'static str {
        match self {
            Self::Key(_) => "this API key",
            Self::Team(_) | Self::Visitors(_) => "this sandbox's team",
            Self::VisitorsOf(_) => "this sandbox",
            _ => "this address, without a valid key,",
        }
    }

    /// Its rate, and the setting that this comes from.
    fn rate(&self, settings: &ClientLimits) -> (u32, &'static str) {
        let (sandbox, address) =
            (settings.sandbox_requests_per_second, settings.address_requests_per_second.get());
        match self {
            Self::Key(_) => (settings.key_requests_per_second.get(), "key_requests_per_second"),
            Self::Team(_) | Self::Visitors(_) => (sandbox.get(), "sandbox_requests_per_second"),
            Self::VisitorsOf(_) => (sandbox.get().div_ceil(2), "sandbox_requests_per_second"),
            Self::Handshakes(_) => {
                (address.saturating_mul(HANDSHAKES_PER_REQUEST), "address_requests_per_second")
            }
            _ => (address, "address_requests_per_second"),
        }
    }
}

#[derive(Debug)]
pub struct Allowance {
    rate: Mutex<Rate>,
    open: Arc<Semaphore>,
    /// For work that takes the database or a core, so that others' doesn't queue behind a flood.
    pub turns: Arc<Semaphore>,
    /// A permit for each byte of JSON that may be parsed and in use.
    pub room: Arc<Semaphore>,
}

impl Allowance {
    fn is_in_use(self: &Arc<Self>, now: Instant) -> bool {
        Arc::strong_count(self) > 1
            || [&self.open, &self.turns, &self.room].iter().any(|it| Arc::strong_count(it) > 1)
            || !self.rate.lock().is_rested(now)
    }
}

#[derive(Debug)]
pub struct Accounts {
    settings: ClientLimits,
    open_requests: usize,
    metrics: Arc<Metrics>,
    table: Mutex<Table>,
}

#[derive(Debug)]
struct Table {
    allowances: HashMap<Account, Arc<Allowance>>,
    purged_at: Instant,
}

impl Accounts {
    pub fn new(settings: ClientLimits, open_requests: usize, metrics: Arc<Metrics>) -> Self {
        let table = Table { allowances: HashMap::new(), purged_at: Instant::now() }.into();
        Self { settings, open_requests, metrics, table }
    }

    pub fn get(&self, account: &Account) -> Arc<Allowance> {
        self.get_at(account, Instant::now())
    }

    fn get_at(&self, mut account: &Account, now: Instant) -> Arc<Allowance> {
        static OTHER_ADDRESSES: Account = Account::Address(IpAddr::V4(Ipv4Addr::UNSPECIFIED));
        let Table { allowances, purged_at } = &mut *self.table.lock();
        if let Some(known) = allowances.get(account) {
            return known.clone();
        }
        if now > *purged_at + PURGE_INTERVAL {
            allowances.retain(|_, allowance| allowance.is_in_use(now));
            *purged_at = now;
        }
        if allowances.len() >= MAX_ACCOUNTS && account.is_anonymous() {
            account = &OTHER_ADDRESSES;
        }
        let new = || Allowance {
            rate: Rate::new(account.rate(&self.settings).0, now).into(),
            open: Semaphore::new(self.open_requests_of(account)).into(),
            turns: Semaphore::new(TURNS).into(),
            room: Semaphore::new(ROOM_BYTES).into(),
        };
        allowances.entry(account.clone()).or_insert_with(|| new().into()).clone()
    }

    fn open_requests_of(&self, account: &Account) -> usize {
        match account {
            Account::VisitorsOf(_) => self.open_requests.div_ceil(2),
            _ => self.open_requests,
        }
    }

    /// Counts a request against the account's rate.
    pub fn take(&self, account: &Account) -> Result<(), ApiError> {
        let taken = self.get(account).rate.lock().take(Instant::now());
        taken.map_err(|wait| {
            let (rate, setting) = account.rate(&self.settings);
            let over = format!("is over its limit of {rate} requests a second");
            self.refusal(account, &over, setting).retry_after(wait)
        })
    }

    /// Counts costly work as this many further requests.
    pub fn owe(&self, account: &Account, requests: u32) {
        self.get(account).rate.lock().owe(requests, Instant::now());
    }

    /// Counts a request as open, for as long as the permit is held.
    pub fn open(&self, account: &Account) -> Result<OwnedSemaphorePermit, ApiError> {
        self.get(account).open.clone().try_acquire_owned().map_err(|_| {
            let most = self.open_requests_of(account);
            let over = format!("is at its limit of {most} open requests and streams");
            self.refusal(account, &over, "open_requests")
        })
    }

    fn refusal(&self, account: &Account, over: &str, setting: &'static str) -> ApiError {
        self.metrics.refused(setting);
        let message = format!("{} {over} (clients.{setting}); try again later", account.payer());
        ApiError::over_limit(setting, message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_addresses_fill_neither_the_table_nor_a_keys_place_in_it() {
        let accounts = Accounts::new(ClientLimits::default(), 1, Arc::default());
        let (now, key) = (Instant::now(), Account::Key("a".into()));
        let address = |number| Account::Address(Ipv4Addr::from_bits(number).into());
        let used: Vec<_> = (1..40_000).map(|it| accounts.get_at(&address(it), now)).collect();
        assert_eq!(accounts.table.lock().allowances.len(), MAX_ACCOUNTS + 1);
        assert!(!Arc::ptr_eq(&accounts.get_at(&key, now), used.last().unwrap()));

        let _open = accounts.open(&key).unwrap();
        drop(used);
        accounts.get_at(&address(50_000), now + Duration::from_secs(3600));
        assert_eq!(accounts.table.lock().allowances.len(), 2);
        assert!(accounts.open(&key).is_err());
    }

    #[test]
    fn a_network_of_ipv6_is_one_address() {
        let network = |text: &str| Account::network_of(text.parse().unwrap());
        assert_eq!(network("2001:db8::1"), network("2001:db8::ffff:2"));
        assert_ne!(network("2001:db8::1"), network("2001:db8:0:1::1"));
        assert_eq!(network("::ffff:192.0.2.1"), network("192.0.2.1"));
    }
}
