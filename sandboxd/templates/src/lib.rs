//! Gets templates ready for sandboxes: finds them by name, captures the stock ones and other sizes
//! when they are first asked for, and keeps their files in fast memory.
//!
//! To *capture* a template is to boot its layers once, run its start command, and save the guest.

mod browser;
mod capture;
mod export;
mod images;
mod load;
mod names;
mod stock;
mod tiers;
mod variants;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use guest_image::{BASE, Buildah, Cache, Debian, SshServer, Stock};
use sandboxd_admission::Admission;
use sandboxd_artifacts::Artifacts;
use sandboxd_common::{BaseSettings, KeyedLocks, Result, Tasks};
use sandboxd_machine::Launcher;
use sandboxd_snapshot::Shape;
use sandboxd_store::{Store, TeamId};
use tokio::sync::Notify;
use tokio::task::spawn_blocking;

pub use self::browser::ID as BROWSER_TEMPLATE;
pub use self::capture::fingerprint;
pub use self::images::ImageFiles;
use self::images::ImageTemplates;
use self::load::Loading;
pub use self::variants::{Dataset, Resize, check_memory};
use self::variants::{datasets_of, root_of};

#[derive(Debug)]
pub struct Settings {
    pub base: BaseSettings,
    pub prefetch: bool,
    /// How long a template's ready command may keep failing.
    pub ready_timeout: Duration,
    pub names_per_team: u32,
    /// The largest disk that a create or a build may ask for.
    pub max_disk_mib: u32,
    /// Where the kernel and the stock templates' layers come from.
    pub cache: Cache,
    pub debian: Debian,
}

#[derive(Debug)]
pub struct Templates {
    settings: Settings,
    store: Store,
    artifacts: Arc<Artifacts>,
    admission: Arc<Admission>,
    pub launcher: Arc<Launcher>,
    /// Runs the steps of builds. It is another than `launcher` with `builds.in_containers`.
    pub build_launcher: Arc<Launcher>,
    tasks: Tasks,
    loading: Loading,
    images: ImageTemplates,
    /// A team captures one new size at a time.
    variant_turns: KeyedLocks<TeamId>,
    /// The id of the files from which the browsers' template was last loaded.
    browser_files: tokio::sync::Mutex<String>,
    ssh_server_turn: Arc<tokio::sync::Mutex<()>>,
    /// By team and name, the spawns that have yet to be written. A task looks after each entry.
    spawns: Arc<parking_lot::Mutex<HashMap<(TeamId, String), u32>>>,
    /// Notified when a template is used, since it may then deserve a faster tier.
    used: Notify,
}

impl Templates {
    pub fn new(
        settings: Settings,
        store: Store,
        artifacts: Arc<Artifacts>,
        admission: Arc<Admission>,
        [launcher, build_launcher]: [Arc<Launcher>; 2],
        tasks: Tasks,
    ) -> Arc<Self> {
        Arc::new(Self {
            settings,
            store,
            artifacts,
            admission,
            launcher,
            build_launcher,
            tasks,
            loading: Loading::default(),
            images: ImageTemplates::default(),
            variant_turns: KeyedLocks::default(),
            browser_files: Default::default(),
            ssh_server_turn: Arc::default(),
            spawns: Arc::default(),
            used: Notify::new(),
        })
    }

    /// Makes `base` available. The first time, that takes minutes.
    pub async fn prepare(self: &Arc<Self>) -> Result<()> {
        self.stock(&BASE).await?;
        self.collect().await?;
        if self.artifacts.local.tiers.has_tiers() {
            self.tasks.spawn_until_stopped(self.clone().keep_promoting());
        }
        Ok(())
    }

    /// The archive of the SSH server. The first call fetches it.
    pub async fn ssh_server(&self) -> Result<PathBuf> {
        let (cache, debian) = (self.settings.cache.clone(), self.settings.debian.clone());
        // The others wait here, and not each on a thread of its own.
        let turn = self.ssh_server_turn.clone().lock_owned().await;
        let fetch = move || (SshServer::archive(&cache, &debian), turn).0;
        Ok(spawn_blocking(fetch).await??)
    }

    /// The layer that has Buildah. The first call fetches it from `source`.
    pub async fn buildah(&self, source: &str) -> Result<PathBuf> {
        let (cache, source) = (self.settings.cache.clone(), source.to_owned());
        Ok(spawn_blocking(move || Buildah::image(&cache, &source)).await??)
    }

    /// How long a create waits for its template. It is told to come back a little before E2B's
    /// clients would give up.
    pub fn longest_wait(&self) -> Duration {
        self.launcher.timeout * 5 / 6
    }

    /// The size of `base`, and of a build that asks for none.
    pub fn default_shape(&self) -> Shape {
        let (base, is_emulated) = (&self.settings.base, self.launcher.hypervisor().is_emulated());
        Shape {
            cpus: base.cpus.unwrap_or(if is_emulated { 1 } else { 2 }),
            memory_mib: base.memory_mib,
            disk_mib: base.disk_mib,
        }
    }

    /// Unloads the templates that have lost their last tag or one of their datasets, and removes
    /// the folders that nothing needs.
    pub async fn collect(self: &Arc<Self>) -> Result<()> {
        if self.artifacts.local.templates.list()?.len() <= 1
            && self.artifacts.local.loaded.all().len() <= 1
        {
            // There is only `base`.
            return Ok(());
        }
        // These are read before the tags, so that one which has just got its tag is no orphan.
        let loaded: Vec<_> =
            self.artifacts.local.loaded.all().iter().map(|it| it.id.clone()).collect();
        let captured = self.store.captured_templates().await?;
        let all = loaded.iter().chain(captured.iter().map(|row| &row.id));
        let roots: Vec<_> = all.map(|id| root_of(id).to_owned()).collect();
        let tagged = self.store.tagged_among(&roots).await?;
        let mut deleted = HashSet::new();
        for id in captured.iter().flat_map(|row| datasets_of(&row.id)) {
            deleted.extend(self.store.volume(id).await?.is_none().then_some(id));
        }
        let is_orphan = |id: &&String| {
            (Stock::named(root_of(id)).is_none()
                && *id != BROWSER_TEMPLATE
                && !tagged.contains(root_of(id)))
                || datasets_of(id).any(|dataset| deleted.contains(dataset))
        };
        loaded.iter().filter(is_orphan).for_each(|id| self.artifacts.local.loaded.unload(id));
        for id in captured.iter().map(|row| &row.id).filter(is_orphan) {
            self.store.forget_template(id).await?;
        }
        if self.artifacts.collect_templates().await? {
            let this = self.clone();
            let release = move || {
                this.trim_copies()?;
                this.launcher.runtime.release_removed();
                this.build_launcher.runtime.release_removed();
                Ok(())
            };
            return spawn_blocking(release).await?;
        }
        Ok(())
    }
}
