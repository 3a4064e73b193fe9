//! A key's calls that only read take turns, so that one key's flood delays no other key's calls.

use std::sync::LazyLock;
use std::time::Duration;

use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep_until, timeout};

use crate::app::App;
use crate::limits::TURNS;

/// A call that takes longer is waiting for something, and lets the next one begin.
const TURN_TIMEOUT: Duration = Duration::from_secs(1);
/// The daemon's work is in no team's share of the CPU. So while teams compete for that, a key gets
/// this many reads a second for each core, which take about a twentieth of it.
const CONTENDED_READS: usize = 100;

static CONTENDED_TURN: LazyLock<Duration> = LazyLock::new(|| {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    Duration::from_micros((1_000_000 * TURNS / (CONTENDED_READS * cores)) as u64)
});

#[derive(Debug)]
pub struct Turn(pub(super) OwnedSemaphorePermit);

impl Turn {
    pub async fn spend_on<T>(self, app: &App, mut answer: impl Future<Output = T> + Unpin) -> T {
        let began = Instant::now();
        let Ok(response) = timeout(TURN_TIMEOUT, &mut answer).await else {
            drop(self);
            return answer.await;
        };
        if app.admission.is_cpu_contended() {
            tokio::spawn(async move {
                sleep_until(began + *CONTENDED_TURN).await;
                drop(self.0);
            });
        }
        response
    }
}
