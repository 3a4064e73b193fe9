//! Runs the real scheduler, sandbox tasks, admission, garbage collection and SQL against fake VMs,
//! on a paused clock.
//!
//! Each seed is one history. Clients make random calls at once and sometimes hang up, while VMs
//! die, the database fails, and the daemon crashes or is restarted. Afterwards all that was
//! acknowledged must be there, and when the last sandbox has been killed, nothing may be left.
//!
//! `SIMULATION_SEEDS=17..18` runs other seeds. A failure prints its seed's history.

#![expect(clippy::unwrap_used, reason = "all of this is test code")]

mod checks;
mod clients;
mod daemon;
mod database;
mod driver;
mod model;
mod world;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use sandboxd_common::Stop;
use sandboxd_store::{clock, now};
use tokio::time::sleep;

use crate::daemon::{Daemon, Disk};
use crate::database::Sqlite;
use crate::model::Model;
use crate::world::World;

const SEEDS: Range<u64> = 0..200;
const CLIENTS: usize = 4;

thread_local!(static HAS_PANICKED: Cell<bool> = const { Cell::new(false) });

#[test]
fn nothing_acknowledged_is_lost_and_nothing_leaks() {
    // Sandboxes' tasks survive their own panics, so those would go unseen.
    let usual_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        HAS_PANICKED.set(true);
        usual_hook(panic);
    }));
    let seeds = std::env::var("SIMULATION_SEEDS").map_or(SEEDS, |range| {
        let (first, end) = range.split_once("..").unwrap();
        first.parse().unwrap()..end.parse().unwrap()
    });
    let (next_seed, seen) = (AtomicU64::new(seeds.start), Mutex::new(BTreeMap::<_, u64>::new()));
    let run_seeds = || {
        let sqlite = Sqlite::new();
        while let Some(seed) = Some(next_seed.fetch_add(1, SeqCst)).filter(|it| seeds.contains(it))
        {
            let world = World::new(seed);
            simulate(&world, &sqlite);
            world.require(!HAS_PANICKED.get(), || "a task has panicked".into());
            let violations = world.violations();
            if !violations.is_empty() {
                next_seed.store(seeds.end, SeqCst);
                panic!("{}\n\nseed {seed}: {violations:#?}", world.history());
            }
            let mut seen = seen.lock();
            world.counts().into_iter().for_each(|(what, n)| *seen.entry(what).or_default() += n);
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(run_seeds);
        }
    });
    let seen = seen.into_inner();
    println!("{seen:#?}");
    if seeds == SEEDS {
        // A simulation in which little succeeds, or nothing goes wrong, would prove nothing.
        for what in EXPECTED {
            assert!(seen.get(what).is_some_and(|&count| count >= 20), "too few of: {what}");
        }
    }
}

const EXPECTED: [&str; 23] = [
    "create succeeded",
    "fork succeeded",
    "pause succeeded",
    "connect succeeded",
    "kill succeeded",
    "snapshot succeeded",
    "rollback succeeded",
    "write succeeded",
    "client hung up",
    "limit refused a call",
    "write to the database failed",
    "write to the database only seemed to fail",
    "VM died",
    "guest rebooted",
    "daemon crashed",
    "power was cut",
    "daemon stopped",
    "sandbox expired",
    "retention ran out",
    "resting sandbox got a task",
    "kill cut a save short",
    "save found no room",
    "sandbox was read back",
];

fn simulate(world: &Arc<World>, sqlite: &Sqlite) {
    let (disk, model) = (Disk::new(sqlite), Arc::new(Model::default()));
    let mut time = Timestamp::UNIX_EPOCH;
    for _ in 0..world.random(1..4) {
        time = in_process(world, time, async {
            let daemon = Daemon::start(world, &disk).await;
            world.allow_faults(true);
            for _ in 0..CLIENTS {
                tokio::spawn(clients::keep_calling(world.clone(), daemon.clone(), model.clone()));
            }
            tokio::spawn(driver::keep_disturbing(world.clone()));
            sleep(world.delay(15_000)).await;
            end_daemon(world, &daemon, &model).await;
        });
        model.forget_calls_in_flight();
    }
    in_process(world, time, async {
        let daemon = Daemon::start(world, &disk).await;
        checks::all_acknowledged_is_there(world, &daemon, &model).await;
        checks::timeouts_are_enforced(world, &daemon).await;
        checks::nothing_leaks(world, &daemon, &model).await;
    });
    disk.close();
}

async fn end_daemon(world: &World, daemon: &Daemon, model: &Model) {
    match world.random(0..4) {
        0 => world.note("daemon crashed", ""),
        1 => {
            world.note("power was cut", "");
            world.cut_power();
        }
        how => {
            let how = if how == 2 { Stop::PauseSandboxes } else { Stop::KeepSandboxes };
            world.note("daemon stopped", format_args!("{how:?}"));
            world.in_time("a stop", daemon.tasks.stop(how)).await;
        }
    }
    model.note_daemon_end();
}

/// Runs `work` on a runtime of its own, and then ends all tasks where they stand, as the death of a
/// process does. Returns the time at which the next process starts.
fn in_process(world: &World, start: Timestamp, work: impl Future<Output = ()>) -> Timestamp {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    let end = runtime.block_on(async {
        clock::paused::follow_tokio(start);
        Box::pin(work).await;
        world.allow_faults(false);
        now()
    });
    world.while_process_dies(|| drop(runtime));
    end + SignedDuration::from_secs(world.random(0..20).into())
}
