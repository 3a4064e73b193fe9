//! Counts a server's reports against its volume and its team, and says how much room it gets.

use std::sync::Arc;
use std::time::{Duration, Instant};

use sandboxd_admission::Admission;
use sandboxd_store::{Store, VolumeRecord};
use sandboxd_volume_server::{Grant, Report};
use tokio::task::spawn_blocking;

use crate::folders::Folders;

const REREAD_INTERVAL: Duration = Duration::from_secs(2);
/// A team's other volumes get room at the same time, so each gets only a part of what is left. That
/// is also what its guests can write while no daemon runs.
const GETS_ONE_IN: u64 = 8;

#[derive(Debug)]
pub struct Account {
    id: String,
    /// A host's folder has none, and no limit.
    folders: Option<Folders>,
    store: Store,
    admission: Arc<Admission>,
    row: Option<(VolumeRecord, Instant)>,
    /// The size and the growth that the database has yet to take.
    unstored: Report,
}

impl Account {
    pub fn new(
        id: String,
        folders: Option<Folders>,
        store: &Store,
        admission: &Arc<Admission>,
    ) -> Self {
        let (store, admission) = (store.clone(), admission.clone());
        Self { id, folders, store, admission, row: None, unstored: Report::default() }
    }

    pub fn is_stored(&self) -> bool {
        !self.unstored.has_news()
    }

    /// If the database fails, the grant goes by what it has said before.
    pub async fn settle(&mut self, report: Report) -> Grant {
        let Some(folders) = self.folders.clone() else {
            return Grant { room: u64::MAX, used_bytes: 0, free_bytes: 0 };
        };
        self.unstored = match report.size {
            Some(_) => report,
            None => Report { growth: self.unstored.growth + report.growth, ..self.unstored },
        };
        let (has_grown, Report { size, growth, .. }) = (!self.is_stored(), self.unstored);
        if has_grown && self.store.add_volume_bytes(&self.id, size, growth).await.is_ok() {
            self.unstored = Report::default();
        }
        let is_old = self.row.as_ref().is_none_or(|(_, at)| at.elapsed() >= REREAD_INTERVAL);
        if (has_grown || is_old)
            && let Ok(row) = self.store.volume(&self.id).await
        {
            self.row = row.map(|row| (row, Instant::now()));
        }
        let Some((row, _)) = &self.row else {
            return Grant { room: 0, used_bytes: 0, free_bytes: 0 };
        };
        self.admission.add_volume_bytes(&row.team, report.growth);
        let free = spawn_blocking(move || folders.free_bytes()).await.unwrap_or(0);
        let left = self.admission.volume_storage_left(&row.team, free);
        let room = (left / GETS_ONE_IN).max(report.wanted).min(left);
        Grant { room, used_bytes: row.bytes, free_bytes: left }
    }
}
