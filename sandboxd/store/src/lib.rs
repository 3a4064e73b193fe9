//! The database. It is the truth about what exists; no traffic to a sandbox waits on it.

mod build_cache;
mod build_logs;
mod builds;
mod keys;
mod record;
mod sandboxes;
mod snapshots;
mod templates;
mod user_templates;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use sqlx::migrate::MigrateError;
use sqlx::sqlite::{
    SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteRow, SqliteSynchronous,
};
use sqlx::{Row, SqlitePool};

pub use build_logs::{LogLine, LogQuery};
pub use builds::{BuildRecord, BuildStatus};
pub use keys::{KeyRecord, TeamId};
pub use record::{Base, Birth, Cause, Ended, Keep, Lifecycle, Network, Paused, SandboxRecord};
pub use sandboxes::{Cursor, Filter};
pub use snapshots::{NamedSnapshot, SnapshotFilter};
pub use templates::TemplateRecord;
pub use user_templates::{TagRecord, UserTemplate};

#[derive(Clone, Debug)]
pub struct Store {
    /// Its commits survive a power cut.
    durable: SqlitePool,
    /// Its commits survive the daemon's death, with no wait for the disk. That is enough for rows
    /// about running VMs, which a power cut ends too.
    quick: SqlitePool,
    readers: SqlitePool,
}

impl Store {
    /// Opens the database, creating or migrating it as needed.
    pub async fn open(path: &Path) -> Result<Self> {
        let doing = || format!("opening the database {}", path.display());
        let connect = |synchronous, connections| {
            let options = SqliteConnectOptions::new()
                .filename(path)
                .create_if_missing(true)
                .journal_mode(SqliteJournalMode::Wal)
                .synchronous(synchronous)
                // In KiB. The host caches the file as well.
                .pragma("cache_size", "-128")
                .busy_timeout(Duration::from_secs(30));
            // A file doesn't hang up, so connections are neither tested nor retired.
            let pool = SqlitePoolOptions::new()
                .test_before_acquire(false)
                .idle_timeout(None)
                .max_lifetime(None);
            pool.max_connections(connections).min_connections(connections).connect_with(options)
        };
        let durable = connect(SqliteSynchronous::Full, 1).await.with_context(doing)?;
        match sqlx::migrate!().run(&durable).await {
            Err(MigrateError::VersionMissing(version)) => {
                bail!(
                    "{} is from a newer sandboxd (schema {version}); upgrade this one",
                    path.display()
                )
            }
            other => other.with_context(doing)?,
        }
        Ok(Self {
            durable,
            quick: connect(SqliteSynchronous::Normal, 1).await.with_context(doing)?,
            readers: connect(SqliteSynchronous::Normal, 2).await.with_context(doing)?,
        })
    }

    /// Gives back the room of the write-ahead log, unless somebody is using it just now.
    pub async fn shrink_log(&self) -> Result<()> {
        let sql =
            "PRAGMA busy_timeout = 0; PRAGMA wal_checkpoint(TRUNCATE); PRAGMA busy_timeout = 30000";
        sqlx::raw_sql(sql).execute(&self.durable).await?;
        Ok(())
    }
}

/// The current time, as precisely as the database keeps it.
pub fn now() -> Timestamp {
    Timestamp::from_microsecond(Timestamp::now().as_microsecond())
        .expect("it came from a timestamp")
}

fn time(row: &SqliteRow, column: &str) -> Result<Timestamp> {
    Ok(Timestamp::from_microsecond(row.try_get(column)?)?)
}

fn optional_time(row: &SqliteRow, column: &str) -> Result<Option<Timestamp>> {
    Ok(row.try_get::<Option<i64>, _>(column)?.map(Timestamp::from_microsecond).transpose()?)
}

pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel's generator doesn't fail");
    bytes
}

pub fn random_hex<const BYTES: usize>() -> String {
    data_encoding::HEXLOWER.encode(&random_bytes::<BYTES>())
}
