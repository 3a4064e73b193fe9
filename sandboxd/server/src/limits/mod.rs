//! Limits on what clients take from the daemon: requests, sockets and memory.
//!
//! Each request is charged to an [`Account`], and gets 429 if that is over its rate or has too many
//! requests open. Each connection belongs to the account of its latest request, and counts the
//! memory that it holds in the daemon and in the kernel. When all connections together hold too
//! much, some of those of the account that holds most are closed.

mod accounts;
mod body;
mod connections;
mod frames;
mod rate;
mod settings;
mod shedding;
mod socket;
mod ticket;

use std::sync::Arc;

use sandboxd_common::Metrics;
use sandboxd_store::TeamId;
use tokio::sync::Semaphore;

pub use self::accounts::{Account, Accounts, TURNS};
pub use self::body::{meter_reply, meter_request};
use self::connections::Connections;
pub use self::frames::UnreadFrames;
pub use self::settings::ClientLimits;
pub use self::socket::Socket;
pub use self::ticket::Ticket;

#[derive(Debug)]
pub struct Limiter {
    pub(crate) accounts: Accounts,
    pub(crate) connections: Arc<Connections>,
}

impl Limiter {
    /// `memory_bytes` is the memory that the daemon and its sandboxes may use. This starts the task
    /// that enforces the limits on connections.
    pub fn start(settings: &ClientLimits, memory_bytes: u64, metrics: Arc<Metrics>) -> Self {
        let files = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
        let capacity = settings.capacity(memory_bytes, files.unwrap_or(u64::MAX));
        let connections = Connections::new(capacity, metrics.clone());
        tokio::spawn(connections.clone().keep_shedding());
        let accounts = Accounts::new(settings.clone(), capacity.open_requests, metrics);
        Self { accounts, connections }
    }

    /// Has a permit for each byte of its guests' metrics and logs that a team may have in memory.
    pub(crate) fn room_for_reports(&self, team: &TeamId) -> Arc<Semaphore> {
        self.accounts.get(&Account::Team(team.clone())).room.clone()
    }
}
