//! Keeps a few standbys of each template that is in use. A standby is a clone that has been
//! restored, warmed up and paused, so that a create only has to resume it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use guest_image::Stock;
use parking_lot::Mutex;
use sandboxd_admission::Admission;
use sandboxd_artifacts::{LoadedTemplate, LoadedTemplates};
use sandboxd_common::{StartSettings, Stopwatch, Tasks, seconds};
use sandboxd_governor::{Governor, Pressure};
use sandboxd_machine::AnonymousVm;
use sandboxd_store::TeamId;
use sandboxd_templates::{BROWSER_TEMPLATE, Templates};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};

const BUSY_DELAY: Duration = Duration::from_millis(100);
const RETRY_DELAY: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct Standbys {
    pub settings: StartSettings,
    pub templates: Arc<Templates>,
    pub admission: Arc<Admission>,
    pub governor: Arc<Governor>,
    pub tasks: Tasks,
    /// By the address of each loaded template, since one that is loaded anew has the same id.
    pub queues: Mutex<HashMap<usize, Arc<Queue>>>,
}

/// The standbys of one template.
#[derive(Debug)]
pub struct Queue {
    template: Arc<LoadedTemplate>,
    waiting: Mutex<Vec<AnonymousVm>>,
    takers: Mutex<Takers>,
    wanted: Notify,
}

/// Which teams use a template's standbys.
#[derive(Debug, Default)]
struct Takers {
    first: Option<TeamId>,
    are_several: bool,
    /// The team that took the latest, unless one has been made since.
    latest: Option<TeamId>,
}

impl Queue {
    fn count(&self) -> usize {
        self.waiting.lock().len()
    }

    fn add(&self, standby: AnonymousVm) {
        let mut takers = self.takers.lock();
        takers.latest = None;
        self.waiting.lock().push(standby);
    }

    fn is_stock(&self) -> bool {
        Stock::named(&self.template.id).is_some()
    }

    /// Never returns. Standbys that map a template's files in a slower tier are replaced.
    async fn replace_when_promoted(&self) {
        loop {
            self.template.promoted.notified().await;
            self.waiting.lock().clear();
            self.wanted.notify_one();
        }
    }
}

impl Standbys {
    /// Also counts as a use of the template, whether there was a standby or not.
    /// If several teams use it, one team's burst leaves the last standby for the others.
    pub fn take(
        self: &Arc<Self>,
        template: &Arc<LoadedTemplate>,
        team: &TeamId,
    ) -> Option<AnonymousVm> {
        let queue = self.queue_of(template);
        queue.wanted.notify_one();
        let (mut takers, mut waiting) = (queue.takers.lock(), queue.waiting.lock());
        takers.are_several |= takers.first.get_or_insert_with(|| team.clone()) != team;
        if waiting.len() == 1 && takers.are_several && takers.latest.as_ref() == Some(team) {
            return None;
        }
        takers.latest = Some(team.clone());
        waiting.pop()
    }

    pub fn count(&self) -> usize {
        self.queues.lock().values().map(|queue| queue.count()).sum()
    }

    /// Never returns. It lets stock templates have standbys before their first use.
    pub async fn follow(self: &Arc<Self>, loaded: &LoadedTemplates) {
        loop {
            loaded.added.notified().await;
            for template in loaded.all().iter().filter(|it| it.id != BROWSER_TEMPLATE) {
                self.queue_of(template);
            }
        }
    }

    /// A new queue gets a task, which fills it until its template is unloaded.
    fn queue_of(self: &Arc<Self>, template: &Arc<LoadedTemplate>) -> Arc<Queue> {
        let (mut queues, key) = (self.queues.lock(), Arc::as_ptr(template).addr());
        if let Some(queue) = queues.get(&key) {
            return queue.clone();
        }
        let queue = Arc::new(Queue {
            template: template.clone(),
            waiting: Mutex::default(),
            takers: Mutex::default(),
            wanted: Notify::new(),
        });
        queues.insert(key, queue.clone());
        let (this, own) = (self.clone(), queue.clone());
        self.tasks.spawn(async move {
            tokio::select! {
                biased;
                _ = this.tasks.stopping() => {}
                () = own.template.unloaded.cancelled() => {}
                () = own.replace_when_promoted() => {}
                () = this.drop_under_pressure(&own) => {}
                () = this.keep_filled(&own) => {}
            }
            this.queues.lock().remove(&key);
        });
        queue
    }

    /// Never returns. New ones are made at the template's next use.
    async fn drop_under_pressure(&self, queue: &Queue) {
        loop {
            self.governor.under_pressure().await;
            queue.waiting.lock().clear();
            sleep(BUSY_DELAY).await;
        }
    }

    /// Never returns. It makes one standby at a time, and none while a caller waits for a start.
    async fn keep_filled(&self, queue: &Queue) {
        // The sandbox that was just handed out is about to run its first command. It gets the CPU
        // for as long as a warm-up takes here.
        let mut head_start = Duration::ZERO;
        if !queue.is_stock() {
            queue.wanted.notified().await;
        }
        loop {
            sleep(head_start).await;
            let idle_at = Instant::now() + seconds(self.settings.standby_idle_seconds);
            while Instant::now() < idle_at && self.has_room(queue) {
                if self.admission.is_starting_any() || self.governor.pressure() > Pressure::None {
                    sleep(BUSY_DELAY).await;
                    continue;
                }
                match self.make(&queue.template).await {
                    Ok((standby, warm_up)) => {
                        queue.add(standby);
                        head_start = warm_up;
                    }
                    Err(error) => {
                        tracing::warn!(template = queue.template.id, "making a standby: {error:#}");
                        sleep(RETRY_DELAY).await;
                    }
                }
            }
            tokio::select! {
                biased;
                () = queue.wanted.notified() => {}
                () = sleep_until(idle_at) => {
                    queue.waiting.lock().clear();
                    queue.wanted.notified().await;
                }
            }
        }
    }

    /// Users decide how many other templates there are, so those share one further limit.
    fn has_room(&self, queue: &Queue) -> bool {
        let others = || -> usize {
            self.queues.lock().values().filter(|it| !it.is_stock()).map(|it| it.count()).sum()
        };
        queue.count() < self.settings.standbys
            && (queue.is_stock() || others() < self.settings.other_standbys)
    }

    /// Also returns how long the warm-up took.
    async fn make(&self, loaded: &LoadedTemplate) -> anyhow::Result<(AnonymousVm, Duration)> {
        let launcher = &self.templates.launcher;
        let make = async {
            let spec = self.templates.clone_spec(loaded)?;
            let clone = launcher.start(&spec, &mut Stopwatch::start()).await?;
            let began = Instant::now();
            Ok((clone.warm_up(&loaded.template.manifest).await?, began.elapsed()))
        };
        launcher.with_timeout(make).await
    }
}
