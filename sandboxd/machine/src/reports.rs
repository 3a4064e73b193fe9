//! Reads a guest's metrics and its journal. The guest chooses how large they are and how slowly
//! they come, and clients choose how often they are read, so the memory for them is taken in turns.

use std::sync::Arc;

use anyhow::{Context, Result};
use guest_protocol::{JournalEntry, Sample};
use hyper::body::Body;
use serde::de::DeserializeOwned;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};

use crate::control::{self, Control};
use crate::link::Link;
use crate::text::MAX_LINE_BYTES;

/// The agent's own replies stay below these.
const MAX_METRICS_BYTES: u32 = 256 << 10;
const MAX_JOURNAL_BYTES: u32 = 4 << 20;
const MAX_ENTRIES: usize = 1000;
const MAX_FIELDS: usize = 8;
/// Parsed, a journal can take ten times its size, so only this many are parsed at once.
static PARSERS: Semaphore = Semaphore::const_new(2);

/// One report at a time comes from each guest.
#[derive(Debug, Default)]
pub struct Reports(Mutex<()>);

impl Reports {
    pub async fn samples(&self, link: &Link, room: &Arc<Semaphore>) -> Result<Vec<Sample>> {
        parse(&self.read(link, "/metrics", MAX_METRICS_BYTES, room).await?.0)
    }

    pub async fn journal(&self, link: &Link, room: &Arc<Semaphore>) -> Result<Vec<JournalEntry>> {
        let (json, room) = self.read(link, "/journal", MAX_JOURNAL_BYTES, room).await?;
        let permits = (room, PARSERS.acquire().await?);
        let work = move || {
            let _permits = permits;
            parse(&json).map(trim)
        };
        tokio::task::spawn_blocking(work).await?
    }

    async fn read(
        &self,
        link: &Link,
        path: &str,
        max_bytes: u32,
        room: &Arc<Semaphore>,
    ) -> Result<(Vec<u8>, OwnedSemaphorePermit)> {
        let _turn = self.0.lock().await;
        let mut control = Control::connect(link).await?;
        let body = control.get(path).await?;
        let stated = body.size_hint().exact().and_then(|it| u32::try_from(it).ok());
        let bytes = stated.unwrap_or(max_bytes).min(max_bytes);
        let room = room.clone().acquire_many_owned(bytes).await?;
        Ok((control::read(body, bytes as usize).await?, room))
    }
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).context("the guest's agent sent a malformed reply")
}

/// Drops what an honest agent would not have sent.
fn trim(mut entries: Vec<JournalEntry>) -> Vec<JournalEntry> {
    let mut latest = entries.split_off(entries.len().saturating_sub(MAX_ENTRIES));
    for JournalEntry { message, fields, .. } in &mut latest {
        message.truncate(message.floor_char_boundary(MAX_LINE_BYTES));
        *fields = std::mem::take(fields).into_iter().take(MAX_FIELDS).collect();
    }
    latest
}
