//! What must hold at the end of each seed, once the faults have stopped.

use std::time::Duration;

use sandboxd_artifacts::{Name, Need};
use sandboxd_sandbox::Connect;
use sandboxd_store::{Ended, Keep, SandboxRecord, SnapshotFilter, now};
use tokio::time::sleep;

use crate::daemon::{Daemon, MAX_RUNNING};
use crate::model::{Model, Promises};
use crate::world::{Data, World};

const CONNECT: Connect = Connect { timeout_seconds: 300, own_timeout: false, keep: Keep::Memory };

pub async fn all_acknowledged_is_there(world: &World, daemon: &Daemon, model: &Model) {
    let known = model.sandboxes.lock().clone();
    let rows = daemon.rows().await;
    let strays: Vec<_> = rows.iter().filter(|row| known.iter().all(|it| it.id != row.id)).collect();
    // The kill of a sandbox whose client has hung up is a write like any other, and may fail.
    let may_have_strays = *model.may_have_strays.lock() || world.faults.database;
    world.require(strays.is_empty() || may_have_strays, || format!("nobody knows of {strays:?}"));

    // They are read back one at a time, and so fit within the limit.
    for row in &rows {
        if let Some(sandbox) = daemon.find(world, &row.id).await {
            let is_promised = known.iter().any(|it| it.id == row.id && it.is_paused);
            world.require(!is_promised || row.seems_paused(), || format!("{} runs", row.id));
            let _ = sandbox.pause(Keep::Memory).await;
        }
    }
    for promises in &known {
        match daemon.truth.sandbox(&promises.id).await.unwrap() {
            Some(row) if row.ended.is_some() => check_end(world, promises, &row),
            Some(row) => read_back(world, daemon, promises, &row).await,
            None => world.require(false, || format!("{} has no row", promises.id)),
        }
    }
    let snapshots = model.snapshots.lock().clone();
    for (name, promised) in snapshots {
        let name = Name { name, tag: None };
        match daemon.artifacts.open_named_snapshot(&daemon.team, &name, Need::Whole).await {
            Ok((_, open)) => {
                check_data(world, &name.name, &promised, &world.snapshots.lock()[open.id()])
            }
            Err(error) => world.require(false, || format!("snapshot {}: {error}", name.name)),
        }
    }
}

fn check_end(world: &World, promises: &Promises, row: &SandboxRecord) {
    let Ended { at, reason } = row.ended.as_ref().unwrap();
    let may_expire = !promises.is_paused && promises.lives_until.is_some_and(|time| time <= *at);
    let age = row.started_at.duration_until(*at).as_secs();
    let may_be_outlived = promises.retention_seconds.is_some_and(|kept| age >= kept.into());
    let is_justified = match reason.as_str() {
        "it was killed" => promises.may_be_killed,
        "its timeout passed" => {
            world.note("sandbox expired", &promises.id);
            may_expire
        }
        "it was paused for longer than its retention" => {
            world.note("retention ran out", &promises.id);
            may_be_outlived
        }
        // One of those two has deleted its disk, and the daemon died before it could record that.
        _ => world.faults.database && (may_expire || may_be_outlived),
    };
    world.require(is_justified, || format!("at {at}, {reason}: {promises:?}"));
}

async fn read_back(world: &World, daemon: &Daemon, promises: &Promises, row: &SandboxRecord) {
    let id = &promises.id;
    world.require(!promises.is_killed, || format!("{id} is back after its kill"));
    let has_labels = promises.labels.iter().all(|label| {
        row.spec.network.allow_out.contains(label) && row.spec.metadata.contains_key(label)
    });
    world.require(has_labels, || format!("{id} has lost an edit of its spec"));
    let Some(sandbox) = daemon.find(world, id).await else {
        return check_just_ended(world, daemon, promises, "it has a row and no task").await;
    };
    if let Err(error) = sandbox.connect(CONNECT).await {
        return check_just_ended(world, daemon, promises, &error.to_string()).await;
    }
    let mut promised = promises.data.clone();
    promised.memory.retain(|_| !world.may_lack_memory.lock().contains(id));
    check_data(world, id, &promised, &world.slots.lock()[&sandbox.record().slot].data);
    world.note("sandbox was read back", id);
    if daemon.admission.running_here(&daemon.team) >= MAX_RUNNING {
        sandbox.pause(Keep::Memory).await.unwrap();
    }
}

/// A sandbox may expire while it is read back. Nothing else excuses the `failure`.
async fn check_just_ended(world: &World, daemon: &Daemon, promises: &Promises, failure: &str) {
    match daemon.truth.sandbox(&promises.id).await.unwrap().filter(|row| row.ended.is_some()) {
        Some(row) => check_end(world, promises, &row),
        None => world.require(false, || format!("{} can't be resumed: {failure}", promises.id)),
    }
}

fn check_data(world: &World, name: &str, promised: &Data, found: &Data) {
    let (disk, memory) = (&promised.disk - &found.disk, &promised.memory - &found.memory);
    world.require(disk.is_empty(), || format!("{name} has lost {disk:?} from its disk"));
    world.require(memory.is_empty(), || format!("{name} has lost {memory:?} from its memory"));
}

pub async fn timeouts_are_enforced(world: &World, daemon: &Daemon) {
    let (running, _) = daemon.sandboxes.counts();
    let (reserved, slots) = (daemon.admission.running_here(&daemon.team), world.slots.lock().len());
    world.require((reserved as usize, slots) == (running, running), || {
        format!("{running} sandboxes run, with {reserved} reservations and {slots} slots")
    });
    sleep(Duration::from_secs(1000)).await;
    for row in daemon.rows().await {
        let is_over = row.due_at().is_some_and(|time| time + Duration::from_secs(1) < now());
        world
            .require(row.seems_paused() && !is_over, || format!("its timeout has passed: {row:?}"));
    }
    let tasks = daemon.sandboxes.owned_ids();
    world.require(tasks.is_empty(), || format!("{tasks:?} are paused, and have tasks"));
}

pub async fn nothing_leaks(world: &World, daemon: &Daemon, model: &Model) {
    for row in daemon.rows().await {
        daemon.find(world, &row.id).await.unwrap().kill().await.unwrap();
    }
    let names = daemon.truth.snapshots(&daemon.team, &SnapshotFilter::default(), u32::MAX).await;
    let names = names.unwrap();
    world.require(names.len() >= model.snapshots.lock().len(), || "a name is missing".into());
    for named in names {
        daemon.truth.unname_snapshots(&daemon.team, &named.name, None).await.unwrap();
    }
    sleep(Duration::from_secs(10)).await;
    daemon.scheduler.collect_snapshots(Duration::ZERO).await.unwrap();
    let snapshots = daemon.artifacts.local.snapshots.list().await.unwrap();
    let left = [
        ("rows", daemon.rows().await.len()),
        ("tasks", daemon.sandboxes.owned_ids().len()),
        ("slots", world.slots.lock().len()),
        ("reservations", daemon.admission.running_here(&daemon.team) as usize),
        ("snapshots", snapshots.len()),
    ];
    for (what, count) in left {
        world.require(count == 0, || format!("{count} {what} are left"));
    }
}
