//! The database: SQLite for one node, PostgreSQL for a cluster. It is the truth about what exists;
//! no traffic to a sandbox waits on it.

mod artifacts;
pub mod backend;
mod backup;
mod ballast;
mod build_cache;
mod build_logs;
mod builds;
mod cipher;
mod claims;
pub mod clock;
mod collection;
mod database;
mod dump;
mod encryption;
mod error;
mod events;
mod extents;
mod idempotency;
mod import;
mod inventory;
mod keys;
mod labels;
mod listing;
mod metering;
mod nodes;
mod paused;
mod quotas;
mod record;
mod sandboxes;
mod secrets;
mod snapshots;
mod spec;
mod sql;
mod steps;
mod tables;
mod team_id;
mod team_usage;
mod teams;
mod templates;
mod user_templates;
mod volumes;
mod webhooks;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use sqlx::sqlite::SqliteSynchronous;

pub use artifacts::{Artifact, FileRecord, OwnReplica, Replica};
pub use build_logs::{LogLine, LogQuery};
pub use builds::{BuildRecord, BuildStatus};
pub use cipher::{Cipher, KeyBytes};
pub use claims::{Claim, Refusal};
pub use clock::now;
pub use error::{Error, Result};
pub use events::{Actor, Event, EventDetails, EventFilter};
pub use extents::Extent;
pub use idempotency::EarlierRequest;
pub use import::Imported;
pub use inventory::{Holding, Inventory};
pub use keys::{KeyOptions, KeyRecord, check_key_name};
pub use listing::{Cursor, Filter, SandboxPage};
pub use metering::{Period, Usage};
pub use nodes::{Candidate, NodeChanges, NodeRecord, Report};
pub use paused::Due;
pub use quotas::Quota;
pub use record::{Base, Cause, Ended, Paused, PausedTimeout, SandboxRecord, StartRecord};
pub use secrets::SecretRecord;
pub use snapshots::{NamedSnapshot, SnapshotDetails, SnapshotFilter};
pub use spec::{Keep, Network, SandboxSpec, SpecColumns, VolumeMount};
pub use steps::{Checkpoint, StepDetails, StepRecord};
pub use team_id::TeamId;
pub use team_usage::{Running, SnapshotCount, StoredElsewhere, TeamFiles};
pub use teams::{TeamRecord, TeamState};
pub use templates::TemplateRecord;
pub use user_templates::{TagRecord, UserTemplate};
pub use volumes::VolumeRecord;
pub use webhooks::{Attempt, Delivery, WebhookRecord, WebhookTarget};

use self::backend::Backend;
use self::ballast::Ballast;
use self::database::Database;
use self::sql::sql;

const POSTGRES_CONNECTIONS: u32 = 6;

#[derive(Clone, Debug)]
pub struct Store {
    /// Commits through this survive a power cut.
    durable: Database,
    /// On SQLite, commits through this survive the daemon's death, but don't wait for the disk.
    /// That is enough for logs, counters and tidying up.
    quick: Database,
    readers: Database,
    /// Leases have their own connection, so that no queue of requests makes a node lose its lease.
    leases: Database,
    node: Arc<str>,
    ballast: Option<Ballast>,
    encryption: Arc<encryption::Encryption>,
}

impl Store {
    /// Opens a single node's database, creating or migrating it as needed.
    pub async fn open(path: &Path) -> Result<Self> {
        let open = async {
            let store = Self::with_backend(backend::open_sqlite(path).await?);
            let unsynced = async |connections| {
                backend::sqlite(path, SqliteSynchronous::Normal, connections)
                    .await
                    .map(Database::local)
            };
            anyhow::Ok(Self { quick: unsynced(1).await?, readers: unsynced(2).await?, ..store })
        };
        Ok(open.await.with_context(|| format!("opening the database {}", path.display()))?)
    }

    /// A single node's store that sends every statement to `backend`.
    pub fn with_backend(backend: impl Backend + 'static) -> Self {
        Self::over(Database::local(backend), "")
    }

    /// Opens a cluster's database for one of its nodes, and migrates it as needed.
    pub async fn connect(url: &str, node: &str) -> Result<Self> {
        let pool = backend::postgres(url, POSTGRES_CONNECTIONS)?;
        backend::migrate_postgres(&pool).await.context("opening the database at database_url")?;
        let leases = Database::remote(backend::postgres(url, 1)?);
        Ok(Self { leases, ..Self::over(Database::remote(pool), node) })
    }

    fn over(database: Database, node: &str) -> Self {
        Self {
            durable: database.clone(),
            quick: database.clone(),
            readers: database.clone(),
            leases: database,
            node: node.into(),
            ballast: None,
            encryption: Arc::default(),
        }
    }

    /// Reserves room in the file at `path`, so that SQLite can record a kill on a full disk.
    pub fn with_ballast(self, path: PathBuf) -> Self {
        Self { ballast: (!self.durable.is_remote).then_some(Ballast(path)), ..self }
    }

    /// Tries a cluster's database, and changes nothing. Returns PostgreSQL's version.
    pub async fn probe(url: &str) -> Result<String> {
        database::with_timeout(backend::postgres_version(&backend::postgres(url, 1)?)).await
    }

    /// Whether [`Self::connect`] would migrate nothing. Older nodes can't start once it has.
    pub async fn is_up_to_date(url: &str) -> Result<bool> {
        Ok(backend::inspect_postgres(&backend::postgres(url, 1)?).await?.0)
    }

    /// Whether a cluster's database has a team or a node. It changes nothing.
    pub async fn is_in_use(url: &str) -> Result<bool> {
        Ok(backend::inspect_postgres(&backend::postgres(url, 1)?).await?.1)
    }

    /// The name of the node that this acts for. It is empty outside a cluster.
    pub fn node(&self) -> &str {
        &self.node
    }

    /// Follows a table's name in a query, to say which index it must use. SQLite has no statistics
    /// by which to choose among partial indexes, while PostgreSQL does.
    fn using(&self, index: &str) -> String {
        if self.readers.is_remote { String::new() } else { format!("INDEXED BY {index}") }
    }

    /// A table that has each string of a JSON array in its column `value`.
    fn values_of(&self, parameter: &str) -> String {
        match self.readers.is_remote {
            true => format!("json_array_elements_text({parameter}::json) AS given (value)"),
            false => format!("json_each({parameter})"),
        }
    }

    /// Afterwards, SQLite's file is complete without its write-ahead log.
    pub async fn close(self) {
        for database in [self.readers, self.quick, self.leases, self.durable] {
            database.backend.close().await;
        }
    }

    /// Truncates SQLite's write-ahead log, unless somebody is using it, and refills the ballast.
    pub async fn reclaim_space(&self) -> Result<()> {
        let Some(ballast) = &self.ballast else {
            return Ok(());
        };
        let sql =
            "PRAGMA busy_timeout = 0; PRAGMA wal_checkpoint(TRUNCATE); PRAGMA busy_timeout = 30000";
        let truncated = self.durable.run(sql!(sql)).await;
        if truncated.is_err() {
            // The failure has skipped this.
            self.durable.run(sql!("PRAGMA busy_timeout = 30000")).await?;
        }
        ballast.refill().await;
        truncated.map(drop)
    }
}

/// Checks the name of a team or a node. `what` says which, for the message.
pub fn check_name(what: &str, name: &str) -> anyhow::Result<()> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    anyhow::ensure!(
        (1..=64).contains(&name.len()) && name.bytes().all(is_plain),
        "{what}'s name has 1 to 64 letters, digits, dots, - or _, unlike '{name}'"
    );
    Ok(())
}

pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel's generator doesn't fail");
    bytes
}

pub fn random_hex<const BYTES: usize>() -> String {
    data_encoding::HEXLOWER.encode(&random_bytes::<BYTES>())
}
