//! The daemon's background tasks, and the two signals that they wait for: that the daemon serves
//! requests, and that it is stopping.

use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// How long to rest after work that reads more the more there is stored. It then takes at most a
/// two-hundredth of the time, however much that is.
pub fn rest_after_scan(took: Duration) -> Duration {
    took * 200
}

/// What happens to running sandboxes when the daemon stops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    PauseSandboxes,
    /// They run on, for the next daemon to adopt.
    KeepSandboxes,
}

#[derive(Clone, Debug, Default)]
pub struct Tasks {
    tracker: TaskTracker,
    serving: CancellationToken,
    stop: watch::Sender<Option<Stop>>,
}

impl Tasks {
    /// Starts a task that [`Self::stop`] waits for. It must end by itself once the daemon stops.
    pub fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        self.tracker.spawn(work)
    }

    /// Starts a task that is cancelled when the daemon stops.
    pub fn spawn_until_stopped(&self, work: impl Future<Output = ()> + Send + 'static) {
        let tasks = self.clone();
        self.spawn(async move {
            tokio::select! {
                _ = tasks.stopping() => {}
                () = work => {}
            }
        });
    }

    pub fn mark_serving(&self) {
        self.serving.cancel();
    }

    /// Resolves once the daemon serves requests.
    pub async fn serving(&self) {
        self.serving.cancelled().await;
    }

    pub fn is_stopping(&self) -> bool {
        self.stop.borrow().is_some()
    }

    /// Resolves once the daemon is stopping.
    pub async fn stopping(&self) -> Stop {
        let mut stop = self.stop.subscribe();
        let how = stop.wait_for(Option::is_some).await.ok().and_then(|how| *how);
        how.expect("this holds the sender")
    }

    /// Waits between two attempts at something. Returns false at once if the daemon is stopping.
    pub async fn wait_to_retry(&self, delay: Duration) -> bool {
        timeout(delay, self.stopping()).await.is_err()
    }

    /// Tells every task to stop, and waits until all have.
    pub async fn stop(&self, how: Stop) {
        self.stop.send_replace(Some(how));
        self.tracker.close();
        self.tracker.wait().await;
    }
}
