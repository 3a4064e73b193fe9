//! Puts the daemon's parts together, each with the few others that it uses, and stops them again.
//! `serve` and `doctor` both run one.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use browser_pool::{BrowserPool, JailRuntime};
use sandboxd_admission::{Admission, Folders};
use sandboxd_artifacts::{Artifacts, LocalArtifacts, Replication};
use sandboxd_builder::{BuildCache, BuildTools, Builds, Images};
use sandboxd_cluster::{BuildCount, Cluster, Node, NodeParts, Replicator};
use sandboxd_common::{Membership, Metrics, Standalone, Stop, Tasks, seconds};
use sandboxd_converter::Converter;
use sandboxd_driver::{BrowserVms, Host, Networks, Sampler, VmDriver, wanted_slots};
use sandboxd_events::{Recorder, Webhooks};
use sandboxd_governor::Governor;
use sandboxd_jail::Refusals;
use sandboxd_jail::browser::BrowserJails;
use sandboxd_machine::{Launcher, SlotOptions};
use sandboxd_net::egress::Egress;
use sandboxd_sandbox::{Registry, Services};
use sandboxd_scheduler::Scheduler;
use sandboxd_snapshot::Tier;
use sandboxd_store::Store;
use sandboxd_templates::Templates;
use sandboxd_volumes::Volumes;

use crate::config::{BROWSER_UIDS, CONVERTER_UIDS, Config, VOLUME_UID};
use crate::data_dir::DataDir;
use crate::helper;
use crate::logging::LogFormat;
use crate::runtimes::Runtimes;

pub struct Options<'a> {
    pub config: &'a Config,
    pub data: &'a DataDir,
    pub runtimes: Runtimes,
    pub store: Store,
    pub cluster: Option<Cluster>,
    pub log_format: LogFormat,
    /// Where to note the system calls that VMMs are refused, if anywhere.
    pub refusals: Option<Refusals>,
}

pub struct Daemon {
    pub store: Store,
    pub sandboxes: Arc<Registry>,
    pub scheduler: Arc<Scheduler>,
    pub admission: Arc<Admission>,
    pub templates: Arc<Templates>,
    pub builds: Arc<Builds>,
    pub images: Arc<Images>,
    pub volumes: Arc<Volumes>,
    pub driver: Arc<VmDriver>,
    pub events: Arc<Recorder>,
    pub metrics: Arc<Metrics>,
    pub node: Option<Arc<Node>>,
    pub tasks: Tasks,
    browsers: Arc<BrowserPool>,
}

impl Daemon {
    /// Adopts the sandboxes that still run, and removes whatever has no owner.
    pub async fn open(options: Options<'_>) -> Result<Self> {
        let Options { config, data, runtimes, store, cluster, log_format, refusals } = options;
        let (store, cluster) = (store.with_ballast(data.path("ballast")), cluster.map(Arc::new));
        let (tasks, metrics) = (Tasks::default(), Arc::new(Metrics::default()));

        // Limits and storage.
        let membership: Arc<dyn Membership> = match &cluster {
            Some(cluster) => cluster.members.clone(),
            None => Arc::new(Standalone),
        };
        let admission = Arc::new(Admission::new(
            config.limits.clone(),
            data.slots(),
            store.clone(),
            membership.clone(),
            metrics.clone(),
            tasks.clone(),
        )?);
        let (templates, snapshots) = (data.templates(), data.snapshots());
        let tiers = Tier::list(&config.pool.tiers, &data.pool());
        let open = move || LocalArtifacts::open(templates, snapshots, tiers);
        let local = tokio::task::spawn_blocking(open).await??;
        let isolation = runtimes.usual.hypervisor().isolation();
        let replicator = cluster.clone().map(|cluster| {
            let (local, store, admission) = (local.clone(), store.clone(), admission.clone());
            Replicator::new(cluster, local, store, admission, isolation, tasks.clone())
        });
        let replication: Arc<dyn Replication> = match &replicator {
            Some(replicator) => Arc::new(replicator.clone()),
            None => local.clone(),
        };
        let artifacts = Artifacts::new(local, replication, store.clone());
        Builds::fail_interrupted(&store).await?;
        let build_cache = BuildCache::open(
            data.builds(),
            config.builds.clone(),
            store.clone(),
            admission.clone(),
            artifacts.clone(),
        )
        .await?;
        let (snapshots, templates) = (data.snapshots(), data.templates());
        let folders = Folders { snapshots, templates, build_cache: build_cache.folder().into() };
        admission.start(folders).await?;
        let converter = Arc::new(Converter::new(
            runtimes.erofs_utils.clone(),
            config.first_uid + CONVERTER_UIDS,
        ));
        let volumes = Volumes::open(sandboxd_volumes::Parts {
            converter: converter.clone(),
            settings: config.volumes.clone(),
            store: store.clone(),
            admission: admission.clone(),
            tasks: tasks.clone(),
            launcher: helper::VolumeServer::launcher(data.slots(), log_format),
            is_in_cluster: cluster.is_some(),
            default_folder: data.volumes(),
            servers_folder: data.volume_servers(),
            slots: data.slots(),
            uid: config.first_uid + VOLUME_UID,
        })
        .await?;

        // Processes and jails.
        let events = Recorder::new(store.clone(), config.events);
        store.teams().await?.iter().for_each(|team| events.note_team(&team.id, &team.name));
        let webhooks = Webhooks::new(events.clone(), config.egress.clone())?;
        let (uid, recorder) = (config.first_uid, events.clone());
        let egress = Egress::start(
            move || helper::Egress::command(uid, log_format),
            config.egress.clone(),
            move |team, report| recorder.report(team, report),
        );
        let egress = egress.context("starting an egress process")?;
        let networks = Arc::new(Networks { egress: egress.clone(), store: store.clone() });
        let sampler = Sampler::new(events.clone());
        store.index_labels().await?;
        let mut records = store.active_sandboxes().await?;
        records.extend(store.taken_over_from(&sandboxd_jail::leases(&data.slots())?).await?);
        let parts = sandboxd_governor::Parts {
            settings: config.sleep,
            admission: admission.clone(),
            metrics: metrics.clone(),
            slots: data.slots(),
        };
        let governor = tokio::task::spawn_blocking(|| Governor::start(parts)).await??;
        let browser_jails =
            BrowserJails::open(&data.slots(), config.first_uid + BROWSER_UIDS).await?;
        let has_browser_vms = config.has_browser_vms(runtimes.usual.hypervisor())?;
        let open_launcher = async |runtime, earlier, folder, spare, wanted| {
            let (first_uid, refusals) = (config.first_uid + 1, refusals.clone());
            let slots = SlotOptions { folder, first_uid, spare, refusals };
            Launcher::open(runtime, earlier, egress.clone(), &config.start, slots, &wanted).await
        };
        let mut build_launcher = None;
        if let Some(runtime) = runtimes.for_builds {
            let opened = open_launcher(runtime, Vec::new(), data.build_slots(), 0, HashMap::new());
            build_launcher = Some(opened.await?.0);
        }
        let (spare, wanted) = (config.start.spare_slots, wanted_slots(&records, store.node()));
        // Nothing after this may fail, since dropping a VM that was found would kill it.
        let (launcher, found) =
            open_launcher(runtimes.usual, runtimes.earlier, data.slots(), spare, wanted).await?;

        // Templates, sandboxes and builds.
        let templates = Templates::new(
            sandboxd_templates::Settings {
                base: config.base.clone(),
                prefetch: config.start.prefetch,
                ready_timeout: seconds(config.builds.ready_seconds),
                names_per_team: config.builds.names_per_team,
                max_disk_mib: config.builds.max_disk_mib,
                cache: config.cache(),
                debian: config.debian(),
            },
            store.clone(),
            artifacts.clone(),
            admission.clone(),
            [launcher.clone(), build_launcher.unwrap_or(launcher.clone())],
            tasks.clone(),
        );
        let (settings, start_timeout) = (config.browser, seconds(config.start.timeout_seconds));
        let runtime: Box<dyn browser_pool::Runtime> = if has_browser_vms {
            Box::new(BrowserVms {
                settings,
                templates: templates.clone(),
                governor: governor.clone(),
                budgets: Default::default(),
            })
        } else {
            let (command, governor) = (helper::Browser::launcher(log_format), governor.clone());
            Box::new(JailRuntime {
                settings,
                jails: browser_jails,
                command,
                governor,
                start_timeout,
            })
        };
        let browsers = BrowserPool::new(browser_pool::Parts {
            settings,
            cache: config.cache(),
            debian: config.debian(),
            domain: config.domain_name().into(),
            runtime,
            governor: governor.clone(),
        });
        let host = Host {
            launcher: launcher.clone(),
            artifacts: artifacts.clone(),
            admission: admission.clone(),
            browsers: browsers.clone(),
            governor,
            networks: networks.clone(),
            sampler: sampler.clone(),
            volumes: volumes.clone(),
            metrics: metrics.clone(),
            idle_after: config.pause.idle_seconds.map(seconds),
        };
        let driver = VmDriver::new(host, templates.clone(), config.start.clone(), &tasks);
        let sandboxes = Registry::new(store.clone());
        let scheduler = Scheduler::new(Services {
            store: store.clone(),
            registry: sandboxes.clone(),
            admission: admission.clone(),
            artifacts: artifacts.clone(),
            driver: driver.clone(),
            membership: membership.clone(),
            events: events.clone(),
            metrics: metrics.clone(),
            tasks: tasks.clone(),
        });
        let tools = Arc::new(BuildTools {
            settings: config.builds.clone(),
            store: store.clone(),
            admission: admission.clone(),
            artifacts: artifacts.clone(),
            templates: templates.clone(),
            cache: build_cache.clone(),
            converter,
            turns: Default::default(),
        });
        let images = Images::new(tools.clone(), tasks.clone());
        let builds = Builds::new(tools, tasks.clone());

        // What the last daemon left, and the background work.
        let mut adopted = driver.adopt(found, &records).await;
        let lost = scheduler.recover(records, &mut adopted);
        let node = cluster.zip(replicator).map(|(cluster, replicator)| {
            let (builds, earlier) = (builds.clone(), launcher.earlier_runtimes.iter());
            let parts = NodeParts {
                cluster,
                replicator,
                store: store.clone(),
                sandboxes: sandboxes.clone(),
                scheduler: scheduler.clone(),
                builds: BuildCount(Box::new(move || builds.count())),
                admission: admission.clone(),
                artifacts: artifacts.clone(),
                hypervisor: launcher.hypervisor().clone(),
                earlier_hypervisors: earlier.map(|it| it.hypervisor().clone()).collect(),
                start_timeout: launcher.timeout,
                tasks: tasks.clone(),
            };
            let disks = adopted.into_iter().filter_map(|(id, left)| Some((id, left.stopped?)));
            Node::start(parts, disks.collect())
        });
        // In a cluster, cold snapshots are left to the bucket.
        if node.is_none() {
            let unused_for = seconds(config.pause.compress_after_seconds);
            tasks.spawn_until_stopped(artifacts.keep_compressing(unused_for));
        }
        for sandbox in lost {
            // So that the first caller already finds it paused or ended.
            sandbox.flush().await;
        }
        scheduler.watch_deadlines();
        let running_builds = builds.clone();
        let cancel_builds = move |team: &_| running_builds.cancel(team, None);
        tasks.spawn_until_stopped(scheduler.clone().keep_stopping_teams(cancel_builds));
        tasks.spawn_until_stopped(scheduler.clone().keep_forgetting_ended());
        tasks.spawn_until_stopped(crate::backup::keep_removing_abandoned(data.backup()));
        tasks.spawn_until_stopped(build_cache.keep_trimming());
        tasks.spawn_until_stopped(volumes.clone().keep_up());
        tasks.spawn_until_stopped(egress.keep_up());
        tasks.spawn_until_stopped(networks.keep_fresh());
        tasks.spawn_until_stopped(sampler.keep_sampling());
        tasks.spawn_until_stopped(events.clone().keep_writing(membership));
        tasks.spawn_until_stopped(webhooks.keep_sending(tasks.clone()));
        Ok(Self {
            events,
            store,
            sandboxes,
            scheduler,
            admission,
            templates,
            builds,
            images,
            volumes,
            driver,
            metrics,
            node,
            tasks,
            browsers,
        })
    }

    /// Starts garbage collection, and makes `base` available. The first time, that takes minutes.
    pub async fn prepare(&self, config: &Config) -> Result<()> {
        if let Some(node) = &self.node {
            node.register_artifacts().await?;
        }
        let (templates, idle) =
            (self.templates.clone(), seconds(config.start.standby_idle_seconds));
        self.tasks.spawn_until_stopped(self.scheduler.clone().keep_collecting(templates, idle));
        Ok(self.templates.prepare().await?)
    }

    /// Says that requests are now served, which starts the timeouts that stood still.
    pub async fn set_ready(&self) {
        self.tasks.mark_serving();
        if let Some(node) = &self.node {
            node.set_ready(true).await;
        }
    }

    /// Returns when nothing is left but the sandboxes that were to be kept.
    pub async fn stop(&self, how: Stop) {
        if let Some(node) = &self.node {
            node.set_ready(false).await;
        }
        self.tasks.stop(how).await;
        self.events.close().await;
        self.browsers.close().await;
        // Closing a pool for the second time does nothing.
        self.templates.launcher.slots.close().await;
        self.templates.build_launcher.slots.close().await;
        self.volumes.close().await;
    }
}
