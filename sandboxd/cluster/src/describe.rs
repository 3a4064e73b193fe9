//! Offers this node's own parcels to the others.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use sandboxd_store::FileRecord;
use tempfile::NamedTempFile;
use tokio::task::spawn_blocking;

use crate::chunk::Index;
use crate::depot::{Depot, Known};
use crate::stash::{INDEX, Stash, TABLES};

impl Depot {
    /// Lets other nodes fetch a parcel that this one has whole. A file is read only the first time
    /// that any parcel has it.
    pub async fn describe(
        &self,
        id: &str,
        scope: &str,
        files: Vec<(String, PathBuf)>,
    ) -> Result<()> {
        let _arriving = self.arrivals.read().await;
        let (stash, known, scope) = (self.stash.clone(), self.known.clone(), scope.to_owned());
        let describe = move |(path, file): (String, PathBuf)| {
            let chunks = match index_in(&stash, &known, &file) {
                Some(index) => index,
                None => take_in(&stash, &known, &file, &scope)
                    .with_context(|| format!("reading {}", file.display()))?,
            };
            let id = Index::id_of(&chunks);
            anyhow::Ok(FileRecord { path, id, chunks, folder: String::new(), is_stored: false })
        };
        let records =
            spawn_blocking(move || files.into_iter().map(describe).collect::<Result<Vec<_>>>());
        let records = records.await??;
        self.store.describe(id, &records).await?;
        let (stash, Some(shared)) = (self.stash.clone(), self.shared.clone()) else {
            return Ok(());
        };
        let share = move || {
            for FileRecord { id, .. } in
                records.iter().filter(|it| !shared.path(&it.id, "").exists())
            {
                [TABLES, ""]
                    .iter()
                    .try_for_each(|end| shared.put(&stash.path(id, end), id, end))?;
            }
            anyhow::Ok(())
        };
        if let Err(error) = spawn_blocking(share).await? {
            tracing::warn!("other nodes will fetch what the shared pool lacks: {error:#}");
        }
        Ok(())
    }

    /// The shared pool's copy of one of this node's files.
    pub fn shared_copy(&self, original: &Path) -> Option<PathBuf> {
        let shared = self.shared.as_ref()?;
        let id = id_in(&self.stash, &self.known, original)?;
        Some(shared.path(&id, "")).filter(|copy| copy.exists())
    }

    /// Where a snapshot's image lies in the shared pool, if it does.
    pub fn shared_image(&self, snapshot: &str) -> Option<PathBuf> {
        Some(self.shared.as_ref()?.path(snapshot, ".image"))
    }

    /// What another node asks for. It blocks.
    pub fn piece(&self, file: &str, chunk: u64, blocks: u64) -> Result<Vec<u8>> {
        self.stash.cut(file, chunk, blocks)
    }
}

fn id_in(stash: &Stash, known: &Known, file: &Path) -> Option<String> {
    let file = file.metadata().ok()?;
    let id = known.lock().get(&file.ino())?.clone();
    let stashed = stash.path(&id, "").metadata().ok()?;
    ((stashed.dev(), stashed.ino()) == (file.dev(), file.ino())).then_some(id)
}

fn index_in(stash: &Stash, known: &Known, file: &Path) -> Option<String> {
    let id = id_in(stash, known, file)?;
    fs::read_to_string(stash.path(&id, INDEX)).ok().filter(|index| Index::id_of(index) == id)
}

/// Returns its index.
fn take_in(stash: &Stash, known: &Known, path: &Path, scope: &str) -> Result<String> {
    let (file, tables) = (File::open(path)?, NamedTempFile::new_in(&stash.0)?);
    let index = Index::of(&file, scope, tables.as_file())?.encode();
    let id = Index::id_of(&index);
    tables.as_file().set_permissions(Permissions::from_mode(0o444))?;
    tables.as_file().sync_all()?;
    tables.persist(stash.path(&id, TABLES))?;
    stash.put(path, &id, "")?;
    note(stash, known, &file, &index).map(|()| index)
}

pub(crate) fn note(stash: &Stash, known: &Known, file: &File, index: &str) -> Result<()> {
    let (id, mut copy) = (Index::id_of(index), NamedTempFile::new_in(&stash.0)?);
    copy.write_all(index.as_bytes())?;
    copy.persist(stash.path(&id, INDEX))?;
    known.lock().insert(file.metadata()?.ino(), id);
    Ok(())
}
