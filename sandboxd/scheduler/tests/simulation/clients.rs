//! Clients that make random calls, sometimes hang up, and note what they have been promised.

use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use sandboxd_api::Revision;
use sandboxd_artifacts::Name;
use sandboxd_common::{Error, Result};
use sandboxd_sandbox::{Connect, Sandbox, StartSource};
use sandboxd_scheduler::{Create, Fork, NewSnapshot};
use sandboxd_store::{Keep, SandboxSpec, now};
use tokio::time::{Instant, sleep, timeout};

use crate::daemon::Daemon;
use crate::driver::VARIABLE;
use crate::model::{Model, Promises};
use crate::world::{Data, Power, World};

/// Longer than it takes to tidy up after a create or a fork whose client has hung up.
const TIDYING_TIME: Duration = Duration::from_secs(3);
/// Enough for a few writes to the database, and less than a slow save.
const KILL_TIME: Duration = Duration::from_millis(500);

pub async fn keep_calling(world: Arc<World>, daemon: Arc<Daemon>, model: Arc<Model>) {
    let client = Client { world: &world, daemon: &daemon, model: &model };
    // A daemon that stops closes its port first.
    while !daemon.tasks.is_stopping() {
        let rows = daemon.rows().await;
        let alive = |(index, it): (usize, &Promises)| {
            rows.iter().any(|row| row.id == it.id).then(|| (index, it.id.clone()))
        };
        let known: Vec<_> = model.sandboxes.lock().iter().enumerate().filter_map(alive).collect();
        match world.pick(known).filter(|_| world.chance(92)) {
            Some((index, id)) => {
                if let Some(sandbox) = daemon.find(&world, &id).await {
                    Box::pin(client.use_sandbox(index, &sandbox)).await;
                }
            }
            None => client.create().await,
        }
        sleep(world.delay(600)).await;
    }
}

struct Client<'a> {
    world: &'a World,
    daemon: &'a Daemon,
    model: &'a Model,
}

fn after(seconds: u32) -> Timestamp {
    now() + SignedDuration::from_secs(seconds.into())
}

impl Client<'_> {
    /// Returns the answer if the call was acknowledged.
    async fn call<T>(
        &self,
        success: &'static str,
        about: &str,
        call: impl Future<Output = Result<T>>,
    ) -> Option<T> {
        let (world, name) = (self.world, success.trim_end_matches(" succeeded"));
        world.note("call began", format_args!("{name} {about}"));
        let answer = match world.chance(12) {
            true => timeout(world.delay(400), call).await.ok(),
            false => world.in_time(name, call).await,
        };
        match &answer {
            Some(Ok(_)) => world.note(success, about),
            Some(Err(Error::Busy(why))) if why.contains("limits.") => {
                world.note("limit refused a call", format_args!("{name} {about}"))
            }
            Some(Err(error)) => world.note("call failed", format_args!("{name} {about}: {error}")),
            None => world.note("client hung up", format_args!("{name} {about}")),
        }
        answer?.ok()
    }

    fn timeout_seconds(&self) -> u32 {
        if self.world.chance(30) { self.world.random(1..10) } else { self.world.random(100..400) }
    }

    async fn create(&self) {
        let (world, daemon) = (self.world, self.daemon);
        let longest_retention = if world.chance(60) { 10 } else { 500 };
        let spec = SandboxSpec {
            timeout_seconds: self.timeout_seconds(),
            auto_pause: world.chance(30).then_some(Keep::Memory),
            auto_resume: world.chance(50),
            retention_seconds: world.chance(30).then(|| world.random(1..longest_retention)),
            env: [(VARIABLE.into(), String::new())].into(),
            ..SandboxSpec::default()
        };
        let lives_until = spec.auto_pause.is_none().then(|| after(spec.timeout_seconds));
        let promises = Promises {
            lives_until,
            retention_seconds: spec.retention_seconds,
            ..Promises::default()
        };
        let request = Create { team: daemon.team.clone(), spec, ..Create::default() };
        let create = async {
            let source = StartSource::Template(daemon.template.clone());
            Ok(vec![daemon.scheduler.create_from(source, request).await?.record().id.clone()])
        };
        self.add("create succeeded", "", create, promises).await;
    }

    /// Makes a call that returns new sandboxes, each of which gets these promises.
    async fn add(
        &self,
        success: &'static str,
        about: &str,
        call: impl Future<Output = Result<Vec<String>>>,
        promises: Promises,
    ) -> Vec<String> {
        *self.model.creates_in_flight.lock() += 1;
        let ids = self.call(success, about, call).await;
        for id in ids.iter().flatten() {
            self.world.note("sandbox is known", id);
            self.model.sandboxes.lock().push(Promises { id: id.clone(), ..promises.clone() });
        }
        if ids.is_none() {
            sleep(TIDYING_TIME).await;
        }
        *self.model.creates_in_flight.lock() -= 1;
        ids.unwrap_or_default()
    }

    async fn use_sandbox(&self, index: usize, sandbox: &Sandbox) {
        let (world, model) = (self.world, self.model);
        let before = model.with(index, |it| {
            let before = it.clone();
            (it.calls_in_flight, it.calls_begun) = (it.calls_in_flight + 1, it.calls_begun + 1);
            before
        });
        // Some promises follow only from a call that no other has overlapped.
        let was_alone = || {
            before.calls_in_flight == 0
                && model.with(index, |it| it.calls_begun) == before.calls_begun + 1
        };
        let (id, mut is_rolling_back) = (&before.id, false);
        match world.random(0..100) {
            0..30 => self.write(index, sandbox).await,
            30..42 => {
                let keep = if world.chance(25) { Keep::Disk } else { Keep::Memory };
                world.may_lack_memory.lock().extend((keep == Keep::Disk).then(|| id.clone()));
                if self.call("pause succeeded", id, sandbox.pause(keep)).await.is_some()
                    && was_alone()
                {
                    model.with(index, |it| it.is_paused = true);
                }
            }
            42..60 => {
                let (timeout_seconds, keep) = (self.timeout_seconds(), Keep::Memory);
                self.may_resume(index, timeout_seconds);
                let connect = Connect { timeout_seconds, own_timeout: false, keep };
                self.call("connect succeeded", id, sandbox.connect(connect)).await;
            }
            60..65 => {
                // A fake VM has no guest to reach, so this fails even after it has resumed one.
                self.may_resume(index, 300);
                self.call("traffic succeeded", id, sandbox.reach()).await;
            }
            65..72 => {
                let time = after(self.timeout_seconds());
                model.with(index, |it| it.may_end_at(time));
                if self.call("timeout succeeded", id, sandbox.end_at(time)).await.is_some()
                    && was_alone()
                {
                    model.with(index, |it| it.lives_until = it.lives_until.map(|_| time));
                }
            }
            72..78 => {
                let label = world.next_serial().to_string();
                let key = label.clone();
                let edit = sandbox.edit_spec(|spec| {
                    spec.network.allow_out.push(key.clone());
                    spec.metadata.insert(key, String::new());
                });
                if self.call("edit succeeded", id, edit).await.is_some() {
                    model.with(index, |it| it.labels.insert(label));
                }
            }
            78..84 => self.fork(index, sandbox).await,
            84..90 => self.snapshot(index, sandbox).await,
            90..95 if !before.is_rolling_back => {
                is_rolling_back = true;
                self.roll_back(index, sandbox).await;
            }
            _ => {
                model.with(index, |it| it.may_be_killed = true);
                let kill = async {
                    let began = Instant::now();
                    let killed = sandbox.kill().await;
                    let took = began.elapsed();
                    world.require(took < KILL_TIME, || format!("killing {id} took {took:?}"));
                    killed
                };
                if self.call("kill succeeded", id, kill).await.is_some() {
                    model.with(index, |it| it.is_killed = true);
                }
            }
        }
        // The request of a client that has hung up may still be in the queue.
        world.in_time("a flush", sandbox.flush()).await;
        model.with(index, |it| {
            it.calls_in_flight -= 1;
            it.is_rolling_back &= !is_rolling_back;
        });
    }

    fn may_resume(&self, index: usize, timeout_seconds: u32) {
        self.model.with(index, |it| {
            it.is_paused = false;
            it.may_end_at(after(timeout_seconds));
        });
    }

    /// Writes in the guest, as a command would. That goes past the sandbox's task.
    async fn write(&self, index: usize, sandbox: &Sandbox) {
        let record = sandbox.record();
        // After a write that only seemed to fail, the row is wrong until the task has written it
        // again. A crash in between takes the sandbox back to the moment of that write.
        let row = self.daemon.truth.sandbox(&record.id).await.unwrap().unwrap();
        let mut slots = self.world.slots.lock();
        let Some(slot) = slots.get_mut(&record.slot).filter(|slot| slot.power == Power::Running)
        else {
            return;
        };
        if row.slot != record.slot
            || row.paused.is_some()
            || self.model.with(index, |it| it.is_rolling_back)
        {
            return;
        }
        let value = u64::from(self.world.next_serial());
        let add = |data: &mut Data| (data.disk.insert(value), data.memory.insert(value));
        add(&mut slot.data);
        self.model.with(index, |it| add(&mut it.data));
        self.world.note("write succeeded", format_args!("{} {value}", record.id));
    }

    /// What a snapshot that was taken since `before` must hold.
    fn saved_data(&self, index: usize, before: Data) -> Data {
        let now = self.model.with(index, |it| it.clone());
        let has_memory = !self.world.may_lack_memory.lock().contains(&now.id);
        let mut data = common(&before, &now.data);
        data.memory.retain(|_| has_memory);
        data
    }

    async fn fork(&self, index: usize, parent: &Sandbox) {
        let (scheduler, before) = (&self.daemon.scheduler, self.model.with(index, |it| it.clone()));
        let (count, seconds) = (self.world.random(1..5), self.timeout_seconds());
        let fork = async {
            let children = scheduler
                .fork(
                    parent,
                    Fork { count, timeout_seconds: seconds, ..Fork::default() },
                    Box::new(scheduler.clone()),
                )
                .await?;
            Ok(children.into_iter().flatten().map(|child| child.id.clone()).collect())
        };
        let promises = Promises {
            labels: before.labels,
            retention_seconds: before.retention_seconds,
            lives_until: before.lives_until.map(|_| after(seconds)),
            ..Promises::default()
        };
        let children = self.add("fork succeeded", &before.id, fork, promises).await;
        let data = self.saved_data(index, before.data);
        for child in self.model.sandboxes.lock().iter_mut().filter(|it| children.contains(&it.id)) {
            child.data = data.clone();
        }
    }

    async fn snapshot(&self, index: usize, sandbox: &Sandbox) {
        let before = self.model.with(index, |it| it.clone());
        let name = Name { name: format!("s{}", self.world.next_serial()), tag: None };
        let new = NewSnapshot {
            name: Some(name.clone()),
            keep: Keep::Memory,
            metadata: [].into(),
            ttl_seconds: None,
        };
        let take = self.daemon.scheduler.take_snapshot(sandbox, new);
        if self.call("snapshot succeeded", &before.id, take).await.is_some() {
            let data = self.saved_data(index, before.data);
            self.model.snapshots.lock().push((name.name, data));
        }
    }

    async fn roll_back(&self, index: usize, sandbox: &Sandbox) {
        let Some((name, saved)) = self.world.pick(self.model.snapshots.lock().clone()) else {
            return;
        };
        self.may_resume(index, 0);
        self.model
            .with(index, |it| (it.is_rolling_back, it.data) = (true, common(&it.data, &saved)));
        let (id, to) = (&sandbox.record().id, Revision::Snapshot(name.clone()));
        let roll_back = self.daemon.scheduler.roll_back(sandbox, &to, Keep::Memory);
        if self.call("rollback succeeded", id, roll_back).await.is_some() {
            self.model.with(index, |it| it.data = saved);
        }
    }
}

fn common(one: &Data, other: &Data) -> Data {
    Data { disk: &one.disk & &other.disk, memory: &one.memory & &other.memory }
}
