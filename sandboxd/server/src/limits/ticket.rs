//! What one request holds. It is open until both of its bodies are gone, or its WebSocket ends.

use std::sync::Arc;

use axum::http::Extensions;
use axum::http::request::Parts;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::accounts::{Account, Accounts};
use super::connections::{Charge, Connection};
use super::settings::STREAM_BYTES;
use crate::error::ApiError;

/// A handler's future, and a header's place in its map.
const REQUEST_BYTES: usize = 8 << 10;
const HEADER_BYTES: usize = 128;

#[derive(Clone, Debug)]
pub struct Ticket(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    connection: Arc<Connection>,
    held: Mutex<Held>,
}

#[derive(Debug)]
struct Held {
    memory: Charge,
    open: Vec<OwnedSemaphorePermit>,
    /// The account's room for JSON, and this request's part of it.
    room: Option<Arc<Semaphore>>,
    room_taken: Option<OwnedSemaphorePermit>,
}

impl Ticket {
    /// Opens a request, and leaves a clone of its ticket among its extensions.
    pub fn issue(connection: Arc<Connection>, parts: &mut Parts) -> Self {
        let mut state = connection.state.lock();
        (state.open_requests, state.head_since) = (state.open_requests + 1, None);
        drop(state);
        let headers = parts.headers.iter().map(|(name, value)| name.as_str().len() + value.len());
        let path = parts.uri.path_and_query().map_or(0, |it| it.as_str().len());
        let head = path + headers.sum::<usize>() + parts.headers.len() * HEADER_BYTES;
        let memory = connection.charge(REQUEST_BYTES + head);
        let held = Held { memory, open: Vec::new(), room: None, room_taken: None }.into();
        let ticket = Self(Arc::new(Inner { connection, held }));
        parts.extensions.insert(ticket.clone());
        ticket
    }

    pub fn of(extensions: &Extensions) -> Self {
        extensions.get::<Self>().expect("the listener issues one for each request").clone()
    }

    pub fn connection(&self) -> &Arc<Connection> {
        &self.0.connection
    }

    /// Makes it an open request of each payer, in place of any earlier ones.
    pub fn open(&self, accounts: &Accounts, payers: &[Account]) -> Result<(), ApiError> {
        let open = payers.iter().map(|payer| accounts.open(payer)).collect::<Result<_, _>>()?;
        self.0.held.lock().open = open;
        Ok(())
    }

    /// Says whose memory it takes.
    pub fn set_owner(&self, accounts: &Accounts, owner: Account) {
        self.0.held.lock().room = Some(accounts.get(&owner).room.clone());
        self.connection().set_owner(owner);
    }

    /// Counts memory that it holds until it ends.
    pub fn hold(&self, bytes: usize) {
        let memory = &mut self.0.held.lock().memory;
        memory.set(memory.bytes() + bytes);
    }

    /// Counts the buffers of its connection to a sandbox.
    pub fn hold_stream(&self) {
        self.hold(STREAM_BYTES);
    }

    /// Waits until its account may parse this much more JSON, which can take many times its size.
    pub async fn take_room(&self, bytes: usize) {
        let Some(room) = self.0.held.lock().room.clone() else {
            return;
        };
        let taken = room.acquire_many_owned(bytes.try_into().unwrap_or(u32::MAX)).await;
        self.0.held.lock().room_taken = taken.ok();
    }

    pub fn give_back_room(&self) {
        self.0.held.lock().room_taken = None;
    }

    pub fn mark_upgraded(&self) {
        self.connection().state.lock().is_upgraded = true;
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.connection.state.lock().open_requests -= 1;
    }
}
