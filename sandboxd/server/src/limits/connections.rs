//! The table of open connections, with what each holds, and the task that closes some of them.

use std::collections::HashMap;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sandboxd_common::{Metrics, set_gauge};
use sandboxd_sys::socket::{Queued, queued};
use socket2::SockRef;
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::accounts::Account;
use super::settings::Capacity;
use super::shedding::{Usage, choose};

const SWEEP_INTERVAL: Duration = Duration::from_millis(250);
/// The next sweep comes early if the daemon's buffers grow by this much.
const SWEEP_BYTES: usize = 2 << 20;
/// How often the kernel is asked about a socket that we don't use.
const MEASURE_INTERVAL: Duration = Duration::from_secs(2);
/// What a new connection has sent isn't held against it until we have had time to read its key.
const GRACE: Duration = Duration::from_secs(1);
/// A socket and a task.
const CONNECTION_BYTES: usize = 4 << 10;
/// The kernel keeps what a closed socket has left to send, for minutes. So a socket with more than
/// this stays in the table until it has sent it, or until the timeout.
const MAX_LEFT_BYTES: usize = 16 << 10;
const LINGER_TIMEOUT: Duration = Duration::from_secs(600);
/// What an upgraded connection holds towards its sandbox once it has backed up.
const UPGRADE_BACKLOG_BYTES: usize = 512 << 10;

#[derive(Debug)]
pub struct Connections {
    pub capacity: Capacity,
    metrics: Arc<Metrics>,
    table: Mutex<HashMap<u64, Arc<Connection>>>,
    next_id: AtomicU64,
    /// The sum of all charges, and the sum at which it wakes the task.
    charged: AtomicUsize,
    sweep_at: AtomicUsize,
    wake: Notify,
}

#[derive(Debug)]
pub struct Connection {
    pub address: IpAddr,
    id: u64,
    opened_at: Instant,
    all: Weak<Connections>,
    charged: AtomicUsize,
    closed: CancellationToken,
    pub(super) state: Mutex<State>,
}

#[derive(Debug)]
pub(super) struct State {
    /// None once it is closed.
    pub stream: Option<TcpStream>,
    pub owner: Arc<Account>,
    pub open_requests: usize,
    pub used_at: Instant,
    /// When the first byte came of a head that is still unfinished.
    pub head_since: Option<Instant>,
    /// Whether bytes that come between requests are a head. In HTTP/2 they may be pings.
    pub is_http1: bool,
    pub is_upgraded: bool,
    lingers_since: Option<Instant>,
    queued: Queued,
    measured_at: Instant,
}

/// Memory of the daemon's that counts against a connection until this is dropped.
#[derive(Debug)]
pub struct Charge {
    connection: Arc<Connection>,
    bytes: usize,
}

impl Connections {
    pub fn new(capacity: Capacity, metrics: Arc<Metrics>) -> Arc<Self> {
        Arc::new(Self {
            capacity,
            metrics,
            table: Mutex::default(),
            next_id: 0.into(),
            charged: 0.into(),
            sweep_at: 0.into(),
            wake: Notify::new(),
        })
    }

    pub(super) fn add(self: &Arc<Self>, stream: TcpStream, address: IpAddr) -> Charge {
        let (now, address) = (Instant::now(), Account::network_of(address));
        let state = State {
            stream: Some(stream),
            owner: Account::Address(address).into(),
            open_requests: 0,
            used_at: now,
            head_since: None,
            is_http1: false,
            is_upgraded: false,
            lingers_since: None,
            queued: Queued::default(),
            measured_at: now,
        };
        let connection = Arc::new(Connection {
            address,
            id: self.next_id.fetch_add(1, Relaxed),
            opened_at: now,
            all: Arc::downgrade(self),
            charged: 0.into(),
            closed: CancellationToken::new(),
            state: state.into(),
        });
        let mut table = self.table.lock();
        table.insert(connection.id, connection.clone());
        if table.len() == 1 {
            self.wake.notify_one();
        }
        connection.charge(CONNECTION_BYTES)
    }

    pub async fn keep_shedding(self: Arc<Self>) {
        loop {
            let started = Instant::now();
            let is_empty = self.sweep() == 0;
            self.sweep_at.store(self.charged.load(Relaxed) + SWEEP_BYTES, Relaxed);
            // With many connections, this takes a hundredth of a core, or a fifth in a flood.
            let took = started.elapsed();
            let interval = (took * 100).clamp(SWEEP_INTERVAL, MEASURE_INTERVAL);
            tokio::time::sleep((took * 4).min(SWEEP_INTERVAL)).await;
            tokio::select! {
                () = self.wake.notified() => {}
                () = tokio::time::sleep(interval), if !is_empty => {}
            }
        }
    }

    /// Returns how many connections it found.
    fn sweep(&self) -> usize {
        let (now, mut open, mut usage) = (Instant::now(), Vec::new(), Vec::new());
        let all: Vec<_> = self.table.lock().values().cloned().collect();
        for connection in &all {
            let mut state = connection.state.lock();
            let measured = connection.measure(&mut state, now);
            let is_past =
                |since: Option<Instant>, timeout| since.is_some_and(|it| now > it + timeout);
            let is_late = is_past(state.head_since, self.capacity.head_timeout);
            let has_lingered = is_past(state.lingers_since, LINGER_TIMEOUT)
                || (state.lingers_since.is_some() && state.queued.unsent <= MAX_LEFT_BYTES);
            drop(state);
            if is_late {
                self.metrics.closed("head_seconds");
            }
            if is_late || has_lingered {
                connection.close();
            } else {
                open.push(connection);
                usage.push(measured);
            }
        }
        for (index, setting) in choose(&usage, &self.capacity) {
            self.metrics.closed(setting);
            open[index].close();
            usage[index].bytes = 0;
        }
        set_gauge(&self.metrics.connections, self.table.lock().len());
        set_gauge(&self.metrics.buffered_bytes, usage.iter().map(|it| it.bytes).sum());
        all.len()
    }
}

impl Connection {
    pub fn charge(self: &Arc<Self>, bytes: usize) -> Charge {
        let mut charge = Charge { connection: self.clone(), bytes: 0 };
        charge.set(bytes);
        charge
    }

    /// Resolves when it has been closed. Whatever serves it must then stop.
    pub async fn closed(&self) {
        self.closed.cancelled().await;
    }

    pub fn set_owner(&self, account: Account) {
        let mut state = self.state.lock();
        // One request with no key doesn't make a stranger's of a team's other streams.
        if *state.owner != account && (!account.is_anonymous() || state.open_requests <= 1) {
            state.owner = account.into();
        }
    }

    fn measure(&self, state: &mut State, now: Instant) -> Usage {
        let was_used = state.used_at >= state.measured_at;
        if was_used || now > state.measured_at + MEASURE_INTERVAL {
            (state.queued, state.measured_at) = (state.ask_kernel(), now);
        }
        let mut in_kernel = state.queued.unread + state.queued.unsent;
        if state.owner.is_anonymous() && now < self.opened_at + GRACE {
            in_kernel = 0;
        } else if state.is_upgraded && in_kernel > MAX_LEFT_BYTES {
            in_kernel += UPGRADE_BACKLOG_BYTES;
        }
        Usage {
            owner: state.owner.clone(),
            bytes: self.charged.load(Relaxed) + in_kernel,
            open_requests: state.open_requests,
            silence: now.saturating_duration_since(state.used_at),
        }
    }

    /// Ends it with a reset if that would cut something short.
    fn close(&self) {
        let mut state = self.state.lock();
        let is_cut = state.open_requests > 0 || state.ask_kernel().unsent > MAX_LEFT_BYTES;
        if let (Some(stream), true) = (state.stream.take(), is_cut) {
            let _ = SockRef::from(&stream).set_linger(Some(Duration::ZERO));
        }
        drop(state);
        self.forget();
    }

    /// Closes it once the client has taken what was written.
    pub(super) fn finish(&self) {
        let mut state = self.state.lock();
        state.queued = state.ask_kernel();
        if let (Some(stream), true) = (&state.stream, state.queued.unsent > MAX_LEFT_BYTES) {
            let _ = SockRef::from(stream).shutdown(std::net::Shutdown::Write);
            (state.lingers_since, state.head_since) = (Some(Instant::now()), None);
            return;
        }
        state.stream = None;
        drop(state);
        self.forget();
    }

    fn forget(&self) {
        self.closed.cancel();
        if let Some(all) = self.all.upgrade() {
            all.table.lock().remove(&self.id);
        }
    }
}

impl State {
    fn ask_kernel(&self) -> Queued {
        self.stream.as_ref().and_then(|it| queued(it.as_fd()).ok()).unwrap_or_default()
    }
}

impl Charge {
    pub fn connection(&self) -> &Arc<Connection> {
        &self.connection
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn set(&mut self, bytes: usize) {
        // Atomic sums wrap, so this also subtracts.
        let change = bytes.wrapping_sub(std::mem::replace(&mut self.bytes, bytes));
        if change == 0 {
            return;
        }
        self.connection.charged.fetch_add(change, Relaxed);
        if let Some(all) = self.connection.all.upgrade()
            && all.charged.fetch_add(change, Relaxed).wrapping_add(change)
                > all.sweep_at.load(Relaxed)
        {
            all.wake.notify_one();
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}
