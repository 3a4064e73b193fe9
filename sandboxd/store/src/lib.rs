//! The database: SQLite for one node, PostgreSQL for a cluster. It is the truth about what exists;
//! no traffic to a sandbox waits on it.

mod artifacts;
mod build_cache;
mod build_logs;
mod builds;
mod import;
mod keys;
mod nodes;
mod pool;
mod record;
mod sandboxes;
mod snapshots;
mod sql;
mod templates;
mod user_templates;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use sqlx::sqlite::SqliteSynchronous;

pub use artifacts::{Artifact, FileRecord, OwnReplica, Replica};
pub use build_logs::{LogLine, LogQuery};
pub use builds::{BuildRecord, BuildStatus};
pub use import::Imported;
pub use keys::{KeyRecord, TeamId};
pub use nodes::{Candidate, NodeRecord, Report};
pub use pool::Unavailable;
pub use record::{
    Base, Cause, Ended, Keep, Lifecycle, Network, Paused, PausedTimeout, SandboxRecord, StartRecord,
};
pub use sandboxes::{Cursor, Filter};
pub use snapshots::{NamedSnapshot, SnapshotFilter};
pub use templates::TemplateRecord;
pub use user_templates::{TagRecord, UserTemplate};

use self::pool::Pool;

const POSTGRES_CONNECTIONS: u32 = 6;

#[derive(Clone, Debug)]
pub struct Store {
    /// Its commits survive a power cut.
    durable: Pool,
    /// On SQLite, its commits survive the daemon's death, with no wait for the disk. That is enough
    /// for logs, counters and tidying up.
    quick: Pool,
    readers: Pool,
    /// So that no queue of requests makes a node lose its lease.
    leases: Pool,
    node: Arc<str>,
}

impl Store {
    /// Opens a single node's database, creating or migrating it as needed.
    pub async fn open(path: &Path) -> Result<Self> {
        let open = async {
            let durable = Pool::sqlite(path, SqliteSynchronous::Full, 1).await?;
            durable.migrate().await?;
            anyhow::Ok(Self {
                leases: durable.clone(),
                durable,
                quick: Pool::sqlite(path, SqliteSynchronous::Normal, 1).await?,
                readers: Pool::sqlite(path, SqliteSynchronous::Normal, 2).await?,
                node: "".into(),
            })
        };
        open.await.with_context(|| format!("opening the database {}", path.display()))
    }

    /// Opens a cluster's database for one of its nodes, and migrates it as needed.
    pub async fn connect(url: &str, node: &str) -> Result<Self> {
        let pool = Pool::postgres(url, POSTGRES_CONNECTIONS)?;
        pool.migrate().await.context("opening the database at database_url")?;
        Ok(Self {
            durable: pool.clone(),
            quick: pool.clone(),
            readers: pool,
            leases: Pool::postgres(url, 1)?,
            node: node.into(),
        })
    }

    /// Tries a cluster's database, and changes nothing. Returns PostgreSQL's version.
    pub async fn probe(url: &str) -> Result<String> {
        pool::postgres_version(url).await
    }

    /// The name of the node that this acts for. It is empty outside a cluster.
    pub fn node(&self) -> &str {
        &self.node
    }

    /// SQLite's file is then complete by itself.
    pub async fn close(self) {
        for pool in [self.readers, self.quick, self.leases, self.durable] {
            match pool {
                Pool::Sqlite(pool) => pool.close().await,
                Pool::Postgres(pool) => pool.close().await,
            }
        }
    }

    /// Gives back the room of SQLite's write-ahead log, unless somebody is using it just now.
    pub async fn shrink_log(&self) -> Result<()> {
        let sql =
            "PRAGMA busy_timeout = 0; PRAGMA wal_checkpoint(TRUNCATE); PRAGMA busy_timeout = 30000";
        if let Pool::Sqlite(pool) = &self.durable {
            sqlx::raw_sql(sql).execute(pool).await?;
        }
        Ok(())
    }
}

/// Of a team or a node. `what` is which.
pub fn check_name(what: &str, name: &str) -> Result<()> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    ensure!(
        (1..=64).contains(&name.len()) && name.bytes().all(is_plain),
        "{what}'s name has 1 to 64 letters, digits, dots, - or _, unlike '{name}'"
    );
    Ok(())
}

/// The current time, as precisely as the database keeps it.
pub fn now() -> Timestamp {
    Timestamp::from_microsecond(Timestamp::now().as_microsecond())
        .expect("it came from a timestamp")
}

pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel's generator doesn't fail");
    bytes
}

pub fn random_hex<const BYTES: usize>() -> String {
    data_encoding::HEXLOWER.encode(&random_bytes::<BYTES>())
}
