//! Offers this node's own artifacts to the others.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use sandboxd_store::FileRecord;
use tempfile::NamedTempFile;
use tokio::task::spawn_blocking;

use super::{ArtifactExchange, Known};
use crate::chunk::Index;
use crate::file_store::{FileStore, INDEX, TABLES};

impl ArtifactExchange {
    /// Lets other nodes fetch an artifact that this one has whole. A file is read only the first
    /// time that any artifact has it.
    pub async fn describe(
        &self,
        id: &str,
        scope: &str,
        files: Vec<(String, PathBuf)>,
    ) -> Result<()> {
        let _arriving = self.arrivals.read().await;
        let (file_store, known, scope) =
            (self.file_store.clone(), self.known.clone(), scope.to_owned());
        let describe = move |(path, file): (String, PathBuf)| {
            let chunks = match index_in(&file_store, &known, &file) {
                Some(index) => index,
                None => add_file(&file_store, &known, &file, &scope)
                    .with_context(|| format!("reading {}", file.display()))?,
            };
            let id = Index::id_of(&chunks);
            let (bytes, folder) = (Index::decode(&id, &chunks)?.data_bytes(), String::new());
            anyhow::Ok(FileRecord { path, id, chunks, bytes, folder, is_stored: false })
        };
        let records =
            spawn_blocking(move || files.into_iter().map(describe).collect::<Result<Vec<_>>>());
        let records = records.await?.inspect_err(|_| *self.trimmed_at.lock() = None)?;
        // The artifact may have been deleted meanwhile.
        self.released_files.lock().extend(records.iter().map(|it| it.id.clone()));
        self.store.describe(id, &records).await?;
        let (file_store, Some(shared)) = (self.file_store.clone(), self.shared.clone()) else {
            return Ok(());
        };
        let share = move || {
            for FileRecord { id, .. } in
                records.iter().filter(|it| !shared.path(&it.id, "").exists())
            {
                [TABLES, ""]
                    .iter()
                    .try_for_each(|end| shared.put(&file_store.path(id, end), id, end))?;
            }
            anyhow::Ok(())
        };
        if let Err(error) = spawn_blocking(share).await? {
            tracing::warn!("other nodes will fetch what the shared pool lacks: {error:#}");
        }
        Ok(())
    }

    /// The id of one of this node's files, once that has been described.
    pub fn id_of(&self, file: &Path) -> Option<String> {
        id_in(&self.file_store, &self.known, file)
    }

    /// The file's copy on the shared device or in the shared pool.
    pub fn shared_copy(&self, id: &str) -> Option<PathBuf> {
        let on_device = self.device.as_ref().and_then(|device| device.copy_of(id));
        on_device.or_else(|| Some(self.shared.as_ref()?.path(id, "")).filter(|copy| copy.exists()))
    }

    /// Where a snapshot's image lies in the shared pool, if it does.
    pub fn shared_image(&self, snapshot: &str) -> Option<PathBuf> {
        Some(self.shared.as_ref()?.path(snapshot, ".image"))
    }
}

fn id_in(file_store: &FileStore, known: &Known, file: &Path) -> Option<String> {
    let file = file.metadata().ok()?;
    let id = known.lock().get(&file.ino())?.clone();
    let stored = file_store.path(&id, "").metadata().ok()?;
    ((stored.dev(), stored.ino()) == (file.dev(), file.ino())).then_some(id)
}

fn index_in(file_store: &FileStore, known: &Known, file: &Path) -> Option<String> {
    let id = id_in(file_store, known, file)?;
    fs::read_to_string(file_store.path(&id, INDEX)).ok().filter(|index| Index::id_of(index) == id)
}

/// Adds a file to the file store, and returns its index.
fn add_file(file_store: &FileStore, known: &Known, path: &Path, scope: &str) -> Result<String> {
    let (file, tables) = (File::open(path)?, NamedTempFile::new_in(&file_store.0)?);
    let index = Index::of(&file, scope, tables.as_file())?.encode();
    let id = Index::id_of(&index);
    tables.as_file().set_permissions(Permissions::from_mode(0o444))?;
    tables.as_file().sync_all()?;
    tables.persist(file_store.path(&id, TABLES))?;
    file_store.put(path, &id, "")?;
    note(file_store, known, &file, &index).map(|()| index)
}

pub(crate) fn note(file_store: &FileStore, known: &Known, file: &File, index: &str) -> Result<()> {
    let (id, mut copy) = (Index::id_of(index), NamedTempFile::new_in(&file_store.0)?);
    copy.write_all(index.as_bytes())?;
    copy.persist(file_store.path(&id, INDEX))?;
    known.lock().insert(file.metadata()?.ino(), id);
    Ok(())
}
