//! Keeps a few warm clones of a template for as long as it is busy.

use std::sync::Arc;
use std::time::Duration;

use guest_image::Stock;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};

use crate::Engine;
use crate::machine::Nameless;
use crate::metrics::Stopwatch;
use crate::templates::Served;

const BUSY_DELAY: Duration = Duration::from_millis(100);
const RETRY_DELAY: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
pub struct Standbys {
    waiting: Mutex<Vec<Nameless>>,
    wanted: Notify,
}

impl Standbys {
    /// Also counts as a use of the template, whether there was one or not.
    pub fn take(&self) -> Option<Nameless> {
        self.wanted.notify_one();
        self.waiting.lock().pop()
    }

    pub fn count(&self) -> usize {
        self.waiting.lock().len()
    }

    pub fn replace(&self) {
        self.clear();
        self.wanted.notify_one();
    }

    pub fn clear(&self) {
        self.waiting.lock().clear();
    }
}

/// Never returns. It makes one standby at a time, and none while a caller is waiting for a start.
pub async fn keep_stocked(engine: Arc<Engine>, served: Arc<Served>) {
    let settings = &engine.settings.start;
    let (standbys, cloner) = (&served.standbys, &engine.cloner);
    // The sandbox that was just handed out gets the CPU for as long as a warm-up takes here, since
    // it is about to run its first command.
    let mut head_start = Duration::ZERO;
    let is_stock = |served: &Served| Stock::named(&served.id).is_some();
    // Tenants decide how many other templates there are, and what runs in them.
    let has_room = || {
        let others = engine.catalog.all().into_iter().filter(|other| !is_stock(other));
        is_stock(&served)
            || others.map(|other| other.standbys.count()).sum::<usize>() < settings.other_standbys
    };
    if !is_stock(&served) {
        standbys.wanted.notified().await;
    }
    loop {
        sleep(head_start).await;
        let idle_at = Instant::now() + Duration::from_secs(settings.standby_idle_seconds.into());
        while standbys.count() < settings.standbys && Instant::now() < idle_at && has_room() {
            if !engine.admission.is_quiet() || !engine.admission.has_memory() {
                sleep(BUSY_DELAY).await;
                continue;
            }
            let warmed = cloner.in_time(async {
                let origin = engine.served_origin(&served)?;
                let clone = cloner.restore(&origin, &mut Stopwatch::start()).await?;
                let began = Instant::now();
                let standby = clone.warm(&served.template.manifest).await?;
                head_start = began.elapsed();
                Ok(standby)
            });
            match warmed.await {
                Ok(standby) => standbys.waiting.lock().push(standby),
                Err(error) => {
                    tracing::warn!(template = served.id, "making a standby: {error:#}");
                    sleep(RETRY_DELAY).await;
                }
            }
        }
        tokio::select! {
            biased;
            () = standbys.wanted.notified() => {}
            () = sleep_until(idle_at) => {
                standbys.clear();
                standbys.wanted.notified().await;
            }
        }
    }
}
