//! The real parts of a daemon, put together around the fake driver, and the data folder.

use std::fs;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use sandboxd_admission::Admission;
use sandboxd_artifacts::{Artifacts, LoadedTemplate, LocalArtifacts};
use sandboxd_common::{Limits, Metrics, Standalone, Tasks};
use sandboxd_sandbox::{Registry, Sandbox, Services};
use sandboxd_scheduler::Scheduler;
use sandboxd_snapshot::{Tier, files};
use sandboxd_store::{Filter, SandboxRecord, Store, TeamId};
use tempfile::TempDir;
use tokio::time::sleep;

use crate::database::{Connection, Faulty, Sqlite};
use crate::driver::FakeDriver;
use crate::world::World;

pub const MAX_RUNNING: u32 = 6;
const MANIFEST: &str = r#"{
    "format": 1, "shape": {"cpus": 1, "memory_mib": 1, "disk_mib": 1},
    "hypervisor": {"name": "fake", "version": "1", "machine": "1", "kvm": false, "cpu": []},
    "agent": {"protocol": 1, "envd_version": "1"}, "memory": "mmap", "layers": ["layer0.erofs"],
    "disk": {"file": "disk.raw", "format": "raw"}, "defaults": {"user": "user", "env": {}}
}"#;

/// A data folder. It lies in memory, since snapshots and commits are synced.
pub struct Disk {
    folder: TempDir,
    connection: Connection,
    team: TeamId,
}

impl Disk {
    pub fn new(sqlite: &Sqlite) -> Self {
        let folder = tempfile::tempdir_in("/dev/shm").unwrap();
        let template = folder.path().join("templates/base");
        fs::create_dir_all(&template).unwrap();
        fs::create_dir(folder.path().join("snapshots")).unwrap();
        for (name, content) in [(files::MANIFEST, MANIFEST), (files::SIZES, "{}"), ("disk.raw", "")]
        {
            fs::write(template.join(name), content).unwrap();
        }
        let connection = sqlite.create(&folder.path().join("db"));
        Self { folder, connection, team: sqlite.team.clone() }
    }

    pub fn close(self) {
        self.connection.disconnect();
    }
}

pub struct Daemon {
    pub scheduler: Arc<Scheduler>,
    pub sandboxes: Arc<Registry>,
    pub admission: Arc<Admission>,
    pub artifacts: Arc<Artifacts>,
    pub template: Arc<LoadedTemplate>,
    pub tasks: Tasks,
    pub team: TeamId,
    /// The database with no delays and no faults.
    pub truth: Store,
}

impl Daemon {
    pub async fn start(world: &Arc<World>, disk: &Disk) -> Arc<Self> {
        world.note("daemon started", "");
        let (folder, connection) = (disk.folder.path(), disk.connection.clone());
        let truth = Store::with_backend(connection.clone());
        let store = Store::with_backend(Faulty { connection, world: world.clone() });
        let (tasks, metrics, membership) =
            (Tasks::default(), Arc::new(Metrics::default()), Arc::new(Standalone));
        let limits = Limits {
            sandboxes: MAX_RUNNING,
            concurrent_starts: NonZeroUsize::new(2).unwrap(),
            queued_starts: 2,
            memory_reserve_mib: 0,
            disk_reserve_mib: 0,
            ..Limits::default()
        };
        let admission = Admission::new(
            limits,
            folder.into(),
            store.clone(),
            membership.clone(),
            metrics.clone(),
            tasks.clone(),
        );
        let admission = Arc::new(admission.unwrap());
        let tiers = Tier::list(&[], &folder.join("pool"));
        let local = LocalArtifacts::open(folder.join("templates"), folder.join("snapshots"), tiers)
            .unwrap();
        let template =
            LoadedTemplate::new("base".into(), local.templates.open("base").unwrap(), None);
        let artifacts = Artifacts::new(local.clone(), local, store.clone());
        // Creating the team's store takes another thread, whose timing no seed decides.
        artifacts.local.snapshots.of(&disk.team).await.unwrap();
        let driver = FakeDriver {
            world: world.clone(),
            artifacts: artifacts.clone(),
            admission: admission.clone(),
        };
        let sandboxes = Registry::new(store.clone());
        let scheduler = Scheduler::new(Services {
            events: sandboxd_events::Recorder::new(store.clone(), Default::default()),
            store,
            registry: sandboxes.clone(),
            admission: admission.clone(),
            artifacts: artifacts.clone(),
            driver: Arc::new(driver.clone()),
            membership,
            metrics,
            tasks: tasks.clone(),
        });

        let records = truth.active_sandboxes().await.unwrap();
        let mut adopted = driver.adopt(&records);
        for lost in scheduler.recover(records, &mut adopted) {
            lost.flush().await;
        }
        scheduler.watch_deadlines();
        tasks.mark_serving();
        let (collector, released, world) = (scheduler.clone(), artifacts.clone(), world.clone());
        tasks.spawn_until_stopped(async move {
            loop {
                // It comes sooner than the real one does, to meet more of what is under way.
                released.released.notified().await;
                sleep(world.delay(100)).await;
                let _ = collector.collect_snapshots(Duration::ZERO).await;
            }
        });
        let (template, team) = (template.into(), disk.team.clone());
        Arc::new(Self { scheduler, sandboxes, admission, artifacts, template, tasks, team, truth })
    }

    /// The sandboxes that have not ended.
    pub async fn rows(&self) -> Vec<SandboxRecord> {
        self.truth.sandboxes(&self.team, &Filter::default(), usize::MAX).await.unwrap().records
    }

    /// Finds a sandbox as a request does. Returns none if it has ended, or the database fails.
    pub async fn find(&self, world: &World, id: &str) -> Option<Arc<Sandbox>> {
        let had_task = self.sandboxes.find(id).is_some();
        let found = world.in_time("a lookup", self.scheduler.find(id)).await?.ok()?;
        if !had_task && found.is_some() {
            world.note("resting sandbox got a task", id);
        }
        found
    }
}
