//! Tells the meter which sandboxes run, and writes its sums to the database.

use std::sync::Arc;

use parking_lot::Mutex;
use sandboxd_store::{Result, SandboxRecord, TeamId, Usage, now};

use crate::Recorder;
use crate::meter::Meter;

/// A sandbox counts as running for as long as this is held.
#[derive(Debug)]
pub struct Metered {
    meter: Arc<Mutex<Meter>>,
    team: TeamId,
    /// One sandbox, its vCPUs and its MiB.
    size: [u64; 3],
}

impl Recorder {
    /// Makes `metered` fit the record. A paused sandbox has none.
    pub fn meter(&self, metered: &mut Option<Metered>, record: &SandboxRecord) {
        let size =
            (!record.seems_paused()).then_some([1, record.cpus, record.memory_mib].map(u64::from));
        if metered.as_ref().map(|it| it.size) != size {
            *metered = None;
            *metered = size.map(|size| {
                self.meter.lock().change(&record.team, now(), |sum, index| sum + size[index]);
                Metered { meter: self.meter.clone(), team: record.team.clone(), size }
            });
        }
    }

    pub(crate) fn count(&self, team: &TeamId, usage: Usage) {
        self.meter.lock().minute(team, now()).add(&usage);
    }

    /// Returns once this node's usage until now is in the database.
    pub async fn flush_usage(&self) -> Result<()> {
        let unwritten = {
            let mut meter = self.meter.lock();
            for team in Vec::from_iter(meter.running.keys().cloned()) {
                meter.change(&team, now(), |sum, _| sum);
            }
            std::mem::take(&mut meter.unwritten)
        };
        if unwritten.is_empty() {
            return Ok(());
        }
        let written = self.store.add_usage(&unwritten).await;
        if written.is_err() {
            let mut meter = self.meter.lock();
            unwritten.iter().for_each(|((at, team), usage)| meter.minute(team, *at).add(usage));
        }
        written
    }
}

impl Drop for Metered {
    fn drop(&mut self) {
        self.meter.lock().change(&self.team, now(), |sum, index| sum - self.size[index]);
    }
}
