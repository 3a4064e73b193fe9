//! Lays one template or named snapshot out in a folder, and takes one from such a folder.
//! `docs/formats.md` describes it. The folder lies on the data folder's file system, so its files are
//! hard links.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use sandboxd_admission::DiskUsage;
use sandboxd_artifacts::{Name, Need};
use sandboxd_common::{Error, Result};
use sandboxd_snapshot::{Files, Shape, Snapshot, Template};
use sandboxd_store::{BuildRecord, NamedSnapshot, SnapshotDetails, SnapshotFilter, TeamId, now};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;
use uuid::Uuid;

use crate::Templates;

const FORMAT: u32 = 1;
const MANIFEST: &str = "export.json";
const TEMPLATE: &str = "template";
const SNAPSHOT: &str = "snapshot";

#[derive(Debug, Serialize, Deserialize)]
struct Manifest {
    format: u32,
    name: String,
    snapshot: Option<SnapshotRow>,
}

#[derive(Debug, Serialize, Deserialize)]
struct SnapshotRow {
    sandbox_id: String,
    env: BTreeMap<String, String>,
    details: SnapshotDetails,
}

impl Templates {
    pub async fn export(&self, team: &TeamId, name: &Name, folder: PathBuf) -> Result<()> {
        name.check_unreserved()?;
        let build = self.store.tagged_build(team, &name.name, name.tag()).await?;
        let (template, snapshot, row) = match build.and_then(|build| build.folder) {
            Some(id) => {
                (self.artifacts.replication.open_template(&id, Need::Whole).await?, None, None)
            }
            None => {
                let (NamedSnapshot { sandbox_id, env, details, .. }, open) =
                    self.artifacts.open_named_snapshot(team, name, Need::Whole).await?;
                (open.template, Some(open.snapshot), Some(SnapshotRow { sandbox_id, env, details }))
            }
        };
        let manifest = Manifest { format: FORMAT, name: name.id(), snapshot: row };
        let templates = self.artifacts.local.templates.folder.clone();
        let write = move || {
            // Compression replaces a snapshot's files.
            let _unchanging = sandboxd_artifacts::CollectionLock::exclusive(&templates)?;
            link_all(&template.files()?, &folder.join(TEMPLATE))?;
            if let Some(snapshot) = snapshot {
                link_all(&snapshot.files()?, &folder.join(SNAPSHOT))?;
            }
            anyhow::Ok(fs::write(folder.join(MANIFEST), serde_json::to_vec_pretty(&manifest)?)?)
        };
        Ok(spawn_blocking(write).await??)
    }

    /// The folder's files must be synced. Like a build or a snapshot, it takes the tag from any that
    /// has it. Returns its name.
    pub async fn import(&self, team: &TeamId, name: Option<Name>, folder: PathBuf) -> Result<Name> {
        let invalid = |error| Error::Invalid(format!("the export can't be read: {error:#}"));
        let manifest = read_manifest(&folder).map_err(invalid)?;
        let source = Template::open(folder.join(TEMPLATE)).map_err(invalid)?;
        let name = name.map_or_else(|| manifest.name.parse(), Ok)?;
        name.check_unreserved()?;
        self.admission.check_storage(team, DiskUsage::of(&folder).bytes)?;
        match manifest.snapshot {
            None => self.import_template(team, &name, source).await?,
            Some(row) => {
                let snapshot = Snapshot::remote("", folder.join(SNAPSHOT)).map_err(invalid)?;
                self.import_snapshot(team, &name, source, snapshot, row).await?;
            }
        }
        self.admission.template_added(team);
        self.artifacts.references_changed();
        Ok(name)
    }

    async fn import_template(&self, team: &TeamId, name: &Name, source: Template) -> Result<()> {
        let filter = SnapshotFilter { name: Some(name.name.clone()), ..SnapshotFilter::default() };
        if !self.store.snapshots(team, &filter, 1).await?.is_empty() {
            return Err(Error::Conflict(format!("'{}' is the name of a snapshot", name.name)));
        }
        self.check_name_quota(team, 2).await?;
        let template = self.install_as(Uuid::new_v4(), source).await?;
        let Shape { cpus, memory_mib, disk_mib } = template.manifest.shape;
        let build = BuildRecord {
            id: Uuid::new_v4().to_string(),
            team: team.clone(),
            name: name.name.clone(),
            cpus,
            memory_mib,
            disk_mib,
            tags: vec![name.tag().into()],
            created_at: now(),
            ..BuildRecord::default()
        };
        self.store.add_build(&build).await?;
        // No other build has its id for a fingerprint.
        Ok(self.store.finish_build(&build, &template.id(), &build.id).await?)
    }

    async fn import_snapshot(
        &self,
        team: &TeamId,
        name: &Name,
        base: Template,
        source: Snapshot,
        SnapshotRow { sandbox_id, env, details }: SnapshotRow,
    ) -> Result<()> {
        if self.store.user_template(team, &name.name).await?.is_some() {
            return Err(Error::Conflict(format!("'{}' is the name of a template", name.name)));
        }
        self.admission.check_snapshot_quota(team).await?;
        // A snapshot names its template, so that keeps its id, and may be here already.
        let (replication, build_id) = (&self.artifacts.replication, source.origin()?.0);
        let _template = match replication.open_template(&build_id, Need::Whole).await {
            Ok(template) => template,
            Err(error @ Error::Unavailable(_)) => return Err(error),
            Err(_) => self.install_as(build_id.parse().context("its template's id")?, base).await?,
        };
        let (local, store) =
            (self.artifacts.local.clone(), self.artifacts.local.snapshots.of(team).await?);
        let install = move || {
            let _alone = local.collecting.blocking_lock();
            let snapshot = store.install(&Uuid::new_v4().to_string(), &source.files()?)?;
            snapshot.check_disk().map(|()| snapshot)
        };
        let snapshot = spawn_blocking(install).await??;
        replication.register_snapshot(team, &snapshot).await?;
        let named = NamedSnapshot {
            team: team.clone(),
            name: name.name.clone(),
            tag: name.tag().into(),
            snapshot_id: snapshot.id.clone(),
            build_id,
            sandbox_id,
            env,
            created_at: now(),
            expires_at: None,
            details,
        };
        self.store.name_snapshot(&named).await?;
        self.artifacts.release_snapshots_of(team);
        Ok(())
    }

    async fn install_as(&self, id: Uuid, source: Template) -> Result<Arc<Template>> {
        let local = self.artifacts.local.clone();
        let install = move || {
            let (_alone, files) = (local.collecting.blocking_lock(), source.files()?);
            local.templates.install(&Template { folder: id.to_string().into(), ..source }, &files)
        };
        let template = spawn_blocking(install).await??;
        self.artifacts.replication.register_template(&template).await.map(|()| template)
    }
}

fn link_all(files: &Files, folder: &Path) -> std::io::Result<()> {
    files.iter().try_for_each(|(name, file)| {
        let link = folder.join(name);
        fs::create_dir_all(link.parent().unwrap_or(folder))?;
        fs::hard_link(file, link)
    })
}

fn read_manifest(folder: &Path) -> anyhow::Result<Manifest> {
    let json: serde_json::Value =
        serde_json::from_slice(&fs::read(folder.join(MANIFEST)).context(MANIFEST)?)?;
    let format = &json["format"];
    ensure!(*format == FORMAT, "it has format {format}, not {FORMAT}; upgrade sandboxd");
    Ok(serde_json::from_value(json)?)
}
