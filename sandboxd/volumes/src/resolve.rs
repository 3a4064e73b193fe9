//! Checks the mounts that a create asks for, and finds what their names refer to.

use std::path::Path;

use sandboxd_api as api;
use sandboxd_common::{Error, Result};
use sandboxd_store::{TeamId, VolumeMount};
use sandboxd_templates::Dataset;

use crate::settings::HostFolder;
use crate::state::Volumes;

const MAX_MOUNTS: usize = 16;
const MAX_PATH_BYTES: usize = 1024;
const HOST_PREFIX: &str = "host/";
/// The agent needs these as they are.
const RESERVED: [&str; 3] = ["/dev", "/proc", "/sys"];

impl Volumes {
    /// Also returns the images of those that are frozen.
    pub async fn resolve(
        &self,
        team: &TeamId,
        asked: Vec<api::VolumeMount>,
    ) -> Result<(Vec<VolumeMount>, Vec<Dataset>)> {
        if asked.len() > MAX_MOUNTS {
            return Err(Error::Invalid(format!("volumeMounts may have {MAX_MOUNTS} entries")));
        }
        let (mut mounts, mut datasets) = (Vec::<VolumeMount>::new(), Vec::new());
        for api::VolumeMount { name, path, read_only } in asked {
            let path = check_path(&path, &mounts)?;
            let (id, name, is_writable) = if name.starts_with(HOST_PREFIX) {
                let folder = self.host_folder(team, &name).await?.ok_or_else(|| {
                    Error::NotFound(format!(
                        "the operator offers your team no folder '{name}' (volumes.host_folders)"
                    ))
                })?;
                (None, name, folder.writable)
            } else {
                let (folders, volume) = (self.folders()?, self.find(team, &name).await?);
                let (id, image) = (volume.id.clone(), folders.image(&volume.id));
                datasets.extend(volume.image_bytes.map(|bytes| Dataset { id, image, bytes }));
                (Some(volume.id), volume.name, !volume.is_frozen)
            };
            if read_only == Some(false) && !is_writable {
                return Err(Error::Invalid(format!("'{name}' can only be mounted read-only")));
            }
            let is_read_only = read_only.unwrap_or(!is_writable);
            mounts.push(VolumeMount { name, id, path, is_read_only });
        }
        Ok((mounts, datasets))
    }

    /// Call it once a new sandbox has its row. Until then, its volumes counted as unused.
    pub async fn check_unchanged(&self, mounts: &[VolumeMount]) -> Result<()> {
        for VolumeMount { name, id, is_read_only, .. } in mounts {
            let Some(id) = id else { continue };
            if self.store.volume(id).await?.is_none_or(|it| it.is_frozen && !is_read_only) {
                let message = format!("the volume '{name}' has just been deleted or frozen");
                return Err(Error::Conflict(message));
            }
        }
        Ok(())
    }

    /// Takes a name that starts with `host/`.
    pub(crate) async fn host_folder(
        &self,
        team: &TeamId,
        name: &str,
    ) -> Result<Option<HostFolder>> {
        let found =
            name.strip_prefix(HOST_PREFIX).and_then(|it| self.settings.host_folders.get(it));
        for allowed in found.iter().flat_map(|folder| &folder.teams) {
            if self.store.team_named(allowed).await?.is_some_and(|it| it.id == *team) {
                return Ok(found.cloned());
            }
        }
        Ok(None)
    }
}

/// Returns the path with no `.` and no doubled or final slash.
fn check_path(given: &str, others: &[VolumeMount]) -> Result<String> {
    let parts: Vec<_> = given.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    let path = format!("/{}", parts.join("/"));
    let overlaps =
        |other: &str| Path::new(&path).starts_with(other) || Path::new(other).starts_with(&path);
    let why = if !given.starts_with('/') || parts.contains(&"..") {
        "must be absolute, with no '..'".into()
    } else if given.len() > MAX_PATH_BYTES || given.contains(char::is_control) {
        format!("may have {MAX_PATH_BYTES} bytes, and no control character")
    } else if RESERVED.into_iter().any(overlaps) {
        "must not be /, or lie in /dev, /proc or /sys".into()
    } else if let Some(other) = others.iter().find(|other| overlaps(&other.path)) {
        format!("overlaps the mount at {}", other.path)
    } else {
        return Ok(path);
    };
    Err(Error::Invalid(format!("in volumeMounts, the path {given:?} {why}")))
}
