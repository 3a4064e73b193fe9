//! Opens what the first release stored, which `devtools/release.py` has packed. This crate is the
//! lowest that knows every format.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pmem_base::qcow2::{CLUSTER_BYTES, Layer};
use sandboxd_snapshot::{CheckpointStream, Snapshot, SnapshotStore, Template, WorkingSet, files};
use sandboxd_store::{
    Cause, Filter, Keep, LogQuery, SandboxRecord, SnapshotFilter, Store, random_hex,
};
use serde::Deserialize;
use sqlx::AssertSqlSafe;
use tempfile::TempDir;

use crate::bucket::Bucket;
use crate::chunk::{BLOCK, Blocks, CHUNK, Index, Piece};

const IN_MEMORY: &[u8] = b"in-memory-42";
const ON_DISK: &[u8] = b"on-disk-42";

#[derive(Deserialize)]
struct Stored {
    paused: String,
    paused_without_memory: String,
    running: String,
}

struct Fixture(TempDir);

fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}

impl Fixture {
    fn unpack(name: &str) -> Self {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/format-1");
        let (packed, scratch) =
            (folder.join(format!("{name}.tar.zst")), tempfile::tempdir().unwrap());
        let mut tar = std::process::Command::new("tar");
        assert!(
            tar.arg("-xf").arg(packed).arg("-C").arg(scratch.path()).status().unwrap().success()
        );
        Self(scratch)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn stored(&self) -> Stored {
        serde_json::from_slice(&fs::read(self.path("stored.json")).unwrap()).unwrap()
    }

    /// Only its descriptions were packed, so its other files are holes of their sizes.
    fn template(&self, id: &str) -> Template {
        let folder = self.path("templates").join(id);
        let sizes = fs::read(folder.join(files::SIZES)).unwrap();
        let sizes: std::collections::BTreeMap<String, u64> =
            serde_json::from_slice(&sizes).unwrap();
        for (path, size) in sizes.into_iter().map(|(name, size)| (folder.join(name), size)) {
            if !path.exists() {
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                File::create(path).unwrap().set_len(size).unwrap();
            }
        }
        Template::open(folder).unwrap()
    }

    fn snapshot(&self, record: &SandboxRecord, id: &str) -> Arc<Snapshot> {
        let snapshot_store =
            SnapshotStore::open(self.path("snapshots").join(record.team.as_str())).unwrap();
        let snapshot = snapshot_store.get(id).unwrap();
        snapshot.check_disk().unwrap();
        snapshot
    }

    /// Checks the rows, and the files that they name. Returns the paused sandbox.
    async fn check(&self, store: &Store) -> SandboxRecord {
        let (key, stored) = (fs::read_to_string(self.path("api-key")).unwrap(), self.stored());
        let team = store.key(key.trim().as_bytes()).await.unwrap().unwrap().team_id;
        let listed = store.sandboxes(&team, &Filter::default(), 10).await.unwrap().records;
        let [_, paused, cold] = &listed[..] else { panic!("{listed:?}") };
        for (record, id, keep) in [
            (paused, &stored.paused, Keep::Memory),
            (cold, &stored.paused_without_memory, Keep::Disk),
        ] {
            assert_eq!((&record.id, record.paused.as_ref().unwrap().keep), (id, keep));
            let env = store.variables(id).await.unwrap().unwrap();
            assert_eq!((&*env["KEY"], &*record.spec.metadata["a"]), ("välue", "it's"));
            assert!(
                record.access_token.is_some()
                    && record.expires_at().is_none()
                    && !record.needs_slot()
            );
            let snapshot = self.snapshot(record, &record.base.as_ref().unwrap().snapshot);
            assert_eq!(snapshot.memory().unwrap().is_some(), keep == Keep::Memory);
        }

        let build = store.tagged_build(&team, "app", "v1").await.unwrap().unwrap();
        let log = store.log_lines(&build.id, LogQuery { limit: 100, ..LogQuery::default() }).await;
        assert!(log.unwrap().iter().any(|line| line.message.contains("on-disk")));
        let template = self.template(&build.folder.unwrap());
        assert_eq!((template.id(), template.manifest.layers.len()), (paused.build_id.clone(), 2));
        WorkingSet::load(&template).unwrap();

        let named = store.snapshots(&team, &SnapshotFilter::default(), 10).await.unwrap();
        assert_eq!(named.iter().map(|it| it.id()).collect::<Vec<_>>(), ["saved:default"]);
        for id in [&named[0].snapshot_id, &paused.base.as_ref().unwrap().snapshot] {
            let (snapshot, mut has_secret) = (self.snapshot(paused, id), false);
            let memory = snapshot.memory().unwrap().unwrap();
            memory.hypervisor.fits(&template.manifest.hypervisor).unwrap();
            memory
                .replay(|_, pages| {
                    has_secret |= contains(pages, IN_MEMORY);
                    Ok(())
                })
                .unwrap();
            let path = snapshot.disk_folder().join("0.qcow2");
            let layer = Layer::open(&path, template.manifest.shape.disk_bytes()).unwrap();
            let mut data = [0; CLUSTER_BYTES];
            let has_file = layer.clusters().iter().any(|&(_, cluster)| {
                layer.read(cluster, &mut data).unwrap();
                contains(&data, ON_DISK)
            });
            assert!(has_secret && has_file);
        }
        paused.clone()
    }
}

#[tokio::test]
async fn its_sqlite_database_templates_and_vm_snapshots_open() {
    let fixture = Fixture::unpack("sqlite-and-vms");
    let store = Store::open(&fixture.path("sandboxd.db")).await.unwrap();
    fixture.check(&store).await;

    // It promised to keep what its stop had paused, whatever the timeout.
    let stopped = store.sandbox(&fixture.stored().running).await.unwrap().unwrap();
    assert_eq!(stopped.paused.as_ref().unwrap().cause, Cause::Shutdown);
    assert_eq!(stopped.paused_timeout(), sandboxd_store::PausedTimeout::Off);
}

#[tokio::test]
async fn its_postgres_database_checkpoints_and_bucket_open() {
    let Ok(url) = std::env::var("SANDBOXD_TEST_DATABASE_URL") else {
        // Past the harness, which hides what a passing test prints.
        return writeln!(std::io::stderr(), "skipped: SANDBOXD_TEST_DATABASE_URL is not set")
            .unwrap();
    };
    let (fixture, name) =
        (Fixture::unpack("postgres-and-containers"), format!("t{}", random_hex::<8>()));
    let own = format!("{}/{name}", url.rsplit_once('/').unwrap().0);
    let dump = fs::read_to_string(fixture.path("cluster.sql")).unwrap();
    for (url, sql) in [(&url, format!("CREATE DATABASE {name}")), (&own, dump)] {
        let server = sqlx::PgPool::connect(url).await.unwrap();
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(&server).await.unwrap();
    }
    let store = Store::connect(&own, "one").await.unwrap();
    let paused = fixture.check(&store).await;

    let snapshot = fixture.snapshot(&paused, &paused.base.as_ref().unwrap().snapshot);
    CheckpointStream::unpack(&snapshot.memory().unwrap().unwrap(), |name| {
        Ok(File::create_new(fixture.path(name))?)
    })
    .unwrap();
    assert!(fixture.path("inventory.img").metadata().unwrap().len() > 0);

    let (rows, originals) = (store.files(&snapshot.id).await.unwrap(), snapshot.files().unwrap());
    assert_eq!(rows.len(), originals.len());
    for (path, original) in originals {
        let row = rows.iter().find(|row| row.path == path).unwrap();
        let (index, copy) = (Index::decode(&row.id, &row.chunks).unwrap(), fixture.path("copy"));
        let file = File::create(&copy).unwrap();
        for (number, chunk) in index.chunks() {
            let object = fs::read(fixture.path(&format!("bucket/{}/{chunk}", row.folder))).unwrap();
            let piece = Bucket::unpack(&object).unwrap();
            for (block, data) in Piece::check(&piece, &chunk, Blocks::MAX).unwrap().blocks() {
                file.write_all_at(data, number * CHUNK + block as u64 * BLOCK).unwrap();
            }
        }
        file.set_len(index.bytes).unwrap();
        assert!(fs::read(copy).unwrap() == fs::read(original).unwrap(), "{path}");
    }
}
