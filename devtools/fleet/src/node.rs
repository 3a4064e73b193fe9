//! One node, put together as `sandboxd/src/daemon.rs` does it, with every part that asks the database.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use sandboxd_admission::{Admission, Folders};
use sandboxd_artifacts::{Artifacts, LoadedTemplate, LocalArtifacts};
use sandboxd_cluster::{
    BuildCount, Cluster, JoinOptions, Node, NodeParts, Replicator, S3Settings, Settings,
};
use sandboxd_common::{Limits, Metrics, Tasks};
use sandboxd_converter::Converter;
use sandboxd_events::{Recorder, Webhooks};
use sandboxd_sandbox::{Registry, Sandbox, Services, StartSource};
use sandboxd_scheduler::{Create, Scheduler};
use sandboxd_server::Keys;
use sandboxd_snapshot::{Isolation, Tier, files};
use sandboxd_store::{SandboxSpec, Store, TeamId};
use sandboxd_volumes::Volumes;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixListener;
use tokio::time::sleep;

use crate::driver::Fake;

const MANIFEST: &str = r#"{
    "format": 1, "shape": {"cpus": 1, "memory_mib": 1, "disk_mib": 1},
    "hypervisor": {"name": "fake", "version": "1", "machine": "1", "kvm": false, "cpu": []},
    "agent": {"protocol": 1, "envd_version": "1"}, "memory": "mmap", "layers": ["layer0.erofs"],
    "disk": {"file": "disk.raw", "format": "raw"}, "defaults": {"user": "user", "env": {}}
}"#;
const PREFIX: &str = "node-";
/// As often as the daemon's own garbage collection, which needs real templates.
const COLLECT_INTERVAL: Duration = Duration::from_secs(5);

pub struct FakeNode {
    pub node: Arc<Node>,
    scheduler: Arc<Scheduler>,
    template: Arc<LoadedTemplate>,
    slots: PathBuf,
}

impl FakeNode {
    pub async fn start(url: &str, parent: &Path, number: usize) -> Result<Self> {
        let name = format!("{PREFIX}{number}");
        let path = |part: &str| parent.join(&name).join(part);
        for part in ["templates/base", "snapshots", "slots", "cluster", "builds", "volumes"] {
            fs::create_dir_all(path(part))?;
        }
        for (file, content) in [(files::MANIFEST, MANIFEST), (files::SIZES, "{}")] {
            fs::write(path("templates/base").join(file), content)?;
        }
        let tiers = Tier::list(&[], &path("pool"));
        let local = LocalArtifacts::open(path("templates"), path("snapshots"), tiers)?;
        let template = LoadedTemplate::new("base".into(), local.templates.open("base")?, None);
        let hypervisor = template.template.manifest.hypervisor.clone();

        tokio::spawn(be_pager(UnixListener::bind(path("cluster/pager.sock"))?));
        let store = Store::connect(url, &name).await?;
        store.unlock(&[Default::default()]).await?;
        let cluster = Cluster::join(JoinOptions {
            settings: Settings { advertise: Some("127.0.0.1:1".into()), ..Settings::default() },
            // The bucket is in AWS's variables.
            s3: S3Settings::default(),
            store: store.clone(),
            cluster_id: "fleet".into(),
            folder_id: name.clone(),
            folder: path("cluster"),
            slots: path("slots"),
            hypervisor: hypervisor.clone(),
            pager: sandboxd_cluster::Launcher(Box::new(|| Command::new("false"))),
        });
        let cluster = Arc::new(cluster.await?);
        let (tasks, metrics, members) =
            (Tasks::default(), Arc::new(Metrics::default()), cluster.members.clone());
        let limits = Limits { sandboxes_per_team: u32::MAX, ..Limits::default() };
        let admission = Admission::new(
            limits,
            path("slots"),
            store.clone(),
            members.clone(),
            metrics.clone(),
            tasks.clone(),
        );
        let admission = Arc::new(admission?);
        let (snapshots, templates, build_cache) =
            (path("snapshots"), path("templates"), path("builds"));
        admission.start(Folders { snapshots, templates, build_cache }).await?;
        let replicator = Replicator::new(
            cluster.clone(),
            local.clone(),
            store.clone(),
            admission.clone(),
            Isolation::Vm,
            tasks.clone(),
        );
        let artifacts = Artifacts::new(local, Arc::new(replicator.clone()), store.clone());
        let volumes = Volumes::open(sandboxd_volumes::Parts {
            settings: sandboxd_volumes::Settings {
                folder: Some(path("volumes")),
                ..Default::default()
            },
            store: store.clone(),
            admission: admission.clone(),
            tasks: tasks.clone(),
            launcher: sandboxd_volumes::Launcher(Box::new(|_, _, _, _| Command::new("false"))),
            converter: Arc::new(Converter::new(PathBuf::new(), 0)),
            is_in_cluster: true,
            default_folder: path("volumes"),
            servers_folder: path("volume-servers"),
            slots: path("slots"),
            uid: 0,
        });
        let (sandboxes, events) =
            (Registry::new(store.clone()), Recorder::new(store.clone(), Default::default()));
        let scheduler = Scheduler::new(Services {
            store: store.clone(),
            registry: sandboxes.clone(),
            admission: admission.clone(),
            artifacts: artifacts.clone(),
            driver: Arc::new(Fake),
            membership: members.clone(),
            events: events.clone(),
            metrics,
            tasks: tasks.clone(),
        });
        let parts = NodeParts {
            cluster,
            replicator,
            store: store.clone(),
            sandboxes,
            scheduler: scheduler.clone(),
            builds: BuildCount(Box::new(|| 0)),
            admission,
            artifacts,
            hypervisor,
            earlier_hypervisors: Vec::new(),
            start_timeout: Duration::ZERO,
            tasks: tasks.clone(),
        };
        let node = Node::start(parts, HashMap::new());

        scheduler.watch_deadlines();
        tokio::spawn(scheduler.clone().keep_stopping_teams(|_| {}));
        tokio::spawn(scheduler.clone().keep_forgetting_ended());
        tokio::spawn(keep_collecting(scheduler.clone(), store.clone()));
        tokio::spawn(volumes.await?.keep_up());
        tokio::spawn(events.clone().keep_writing(members));
        tokio::spawn(Webhooks::new(events, Default::default())?.keep_sending(tasks.clone()));
        tokio::spawn(Keys::load(store, name.clone()).await?.keep_fresh());
        tasks.mark_serving();
        node.set_ready(true).await;
        Ok(Self { node, scheduler, template: template.into(), slots: path("slots") })
    }

    pub fn number_of(name: &str) -> Result<usize> {
        Ok(name.trim_start_matches(PREFIX).parse()?)
    }

    pub async fn create(&self, team: &TeamId) -> Result<Arc<Sandbox>> {
        let request = Create {
            team: team.clone(),
            template: "base".into(),
            spec: SandboxSpec { timeout_seconds: 3600, ..SandboxSpec::default() },
            secure: true,
            ..Create::default()
        };
        Ok(self
            .scheduler
            .create_from(StartSource::Template(self.template.clone()), request)
            .await?)
    }

    pub async fn remove_cgroups(&self) -> Result<()> {
        sandboxd_jail::remove_pagers_cgroup(&self.slots).await
    }
}

/// Says yes to each request.
async fn be_pager(listener: UnixListener) -> Result<()> {
    loop {
        let mut stream = BufReader::new(listener.accept().await?.0);
        if stream.read_line(&mut String::new()).await? > 0 {
            stream.write_all(br#"{"Ok": {"decrypts": true}}"#).await.ok();
        }
    }
}

async fn keep_collecting(scheduler: Arc<Scheduler>, store: Store) {
    loop {
        // The store logs nothing, and the benchmark fails on the others' warnings.
        let _ = (store.unname_expired().await, scheduler.collect_snapshots(Duration::ZERO).await);
        sleep(COLLECT_INTERVAL).await;
    }
}
