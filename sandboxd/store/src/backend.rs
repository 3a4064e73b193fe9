//! Connects to SQLite or PostgreSQL, and runs statements on either with the same code.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use async_trait::async_trait;
use sqlx::migrate::{MigrateError, Migrator};
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, Executor, PgConnection, PgPool, SqlitePool};

use crate::error::{Result, of_postgres, of_sqlite};
use crate::sql::Value;
pub use crate::sql::{Row, Sql};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// These are shorter than our own wait for an answer. So nothing commits long after its caller was
/// told that it failed, and a node that is cut off keeps no lock.
/// Behind a pooler, each transaction may get another session, so each sets them.
const BEGIN: &str = "BEGIN; SET LOCAL statement_timeout = '10s'; \
    SET LOCAL idle_in_transaction_session_timeout = '5s'";
/// For the statements outside a transaction. It only spares the server work that nobody waits for.
const SET_TIMEOUT: &str = "SET statement_timeout = '10s'";
/// For migrations and backups, which take as long as they take.
pub(crate) const NO_TIMEOUTS: &str =
    "SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = 0";

const FIRST_WITH_NODES: i64 = 5;

/// A pool of connections. Simulations wrap one to delay its calls and to make them fail.
#[async_trait]
pub trait Backend: std::fmt::Debug + Send + Sync {
    /// Returns how many rows the statement changed.
    async fn execute(&self, sql: Sql) -> Result<u64>;
    /// Runs all of the statements or none, and returns how many rows each changed.
    async fn transact(&self, statements: Vec<Sql>) -> Result<Vec<u64>>;
    async fn fetch(&self, sql: Sql) -> Result<Vec<Row>>;
    async fn close(&self);
}

/// sqlx has separate types for each database, so a macro stands in for a generic implementation.
macro_rules! impl_backend {
    ($name:ident, $pool:ty, $database:ty, $row:path, $error:path, $begin:expr, $clean_text:expr) => {
        pub(crate) mod $name {
            use super::*;

            type Arguments = <$database as sqlx::Database>::Arguments;

            pub(crate) fn query(sql: Sql) -> sqlx::query::Query<'static, $database, Arguments> {
                let query = sqlx::query(AssertSqlSafe(sql.text));
                sql.values.into_iter().fold(query, |query, value| match value {
                    Value::Int(number) => query.bind(number),
                    Value::Text(text) => query.bind(text.map($clean_text)),
                    Value::Bool(truth) => query.bind(truth),
                })
            }

            #[async_trait]
            impl Backend for $pool {
                async fn execute(&self, sql: Sql) -> Result<u64> {
                    Ok(query(sql).execute(self).await.map_err($error)?.rows_affected())
                }

                async fn transact(&self, statements: Vec<Sql>) -> Result<Vec<u64>> {
                    let (mut transaction, mut counts) =
                        (self.begin_with($begin).await.map_err($error)?, Vec::new());
                    for sql in statements {
                        let done = query(sql).execute(&mut *transaction).await.map_err($error)?;
                        counts.push(done.rows_affected());
                    }
                    transaction.commit().await.map_err($error)?;
                    Ok(counts)
                }

                async fn fetch(&self, sql: Sql) -> Result<Vec<Row>> {
                    let rows = query(sql).fetch_all(self).await.map_err($error)?;
                    Ok(rows.into_iter().map($row).collect())
                }

                async fn close(&self) {
                    <$pool>::close(self).await;
                }
            }
        }
    };
}

impl_backend!(for_sqlite, SqlitePool, sqlx::Sqlite, Row::Sqlite, of_sqlite, "BEGIN", String::from);
impl_backend!(for_postgres, PgPool, sqlx::Postgres, Row::Postgres, of_postgres, BEGIN, without_nul);

/// PostgreSQL's text can't hold a NUL. JSON escapes it, so this affects only logs and wrong ids.
fn without_nul(text: String) -> String {
    text.replace('\0', "\u{fffd}")
}

/// Creates or migrates a SQLite database. Commits on this pool survive a power cut.
pub async fn open_sqlite(path: &Path) -> anyhow::Result<impl Backend + use<>> {
    let pool = sqlite(path, SqliteSynchronous::Full, 1).await?;
    explain_migration(sqlx::migrate!().run(&pool).await)?;
    Ok(pool)
}

pub(crate) async fn sqlite(
    path: &Path,
    sync: SqliteSynchronous,
    connections: u32,
) -> sqlx::Result<SqlitePool> {
    let options = SqliteConnectOptions::new()
        .filename(path)
        .create_if_missing(true)
        .journal_mode(SqliteJournalMode::Wal)
        .synchronous(sync)
        // In KiB. The host caches the file as well.
        .pragma("cache_size", "-128")
        .busy_timeout(Duration::from_secs(30));
    // A file doesn't hang up, so connections are neither tested nor retired.
    let pool = SqlitePoolOptions::new()
        .test_before_acquire(false)
        .idle_timeout(None)
        .max_lifetime(None)
        .max_connections(connections)
        .min_connections(connections);
    pool.connect_with(options).await
}

/// The pool makes its first connection when it is first used.
pub(crate) fn postgres(url: &str, connections: u32) -> anyhow::Result<PgPool> {
    ensure!(
        url.starts_with("postgres://") || url.starts_with("postgresql://"),
        "database_url must be like postgres://user:password@host/database"
    );
    let options: PgConnectOptions = url.parse().context("reading database_url")?;
    let pool = PgPoolOptions::new().acquire_timeout(CONNECT_TIMEOUT).max_connections(connections);
    // After a failover, the address may lead to the demoted primary for a while. No connection to
    // that must stay in the pool, so this check takes the place of the usual ping.
    let pool = pool
        .test_before_acquire(false)
        .before_acquire(|connection, _| Box::pin(is_writable(connection)))
        .after_connect(|connection, _| {
            Box::pin(async move { connection.execute(SET_TIMEOUT).await.map(drop) })
        });
    Ok(pool.connect_lazy_with(options.application_name("sandboxd").extra_float_digits(None)))
}

async fn is_writable(connection: &mut PgConnection) -> sqlx::Result<bool> {
    let row = connection.fetch_one("SHOW transaction_read_only").await?;
    Ok(sqlx::Row::try_get::<&str, _>(&row, 0)? == "off")
}

// These connect by themselves, since the pool retries until its time is up and then doesn't
// say why it failed.

pub(crate) async fn migrate_postgres(pool: &PgPool) -> anyhow::Result<()> {
    let (mut connection, mut migrator) =
        (pool.connect_options().connect().await?, postgres_migrator());
    // Its own lock is the session's, which a pooler would pass on to other clients.
    migrator.set_locking(false);
    let applied = schema_version(&mut connection).await?;
    // Each has a transaction to itself, since older nodes may be waiting for its locks. The last run
    // checks those that were applied before.
    let pending = migrator.iter().map(|it| it.version).filter(|version| *version > applied);
    for version in pending.chain([i64::MAX]) {
        let mut transaction = connection.begin().await?;
        transaction.execute(NO_TIMEOUTS).await?;
        transaction
            .execute("SELECT pg_advisory_xact_lock(hashtext('sandboxd migrations'))")
            .await?;
        explain_migration(migrator.run_to(version, &mut *transaction).await)?;
        transaction.commit().await?;
    }
    Ok(())
}

/// Whether it has this release's schema, and whether it has a team or a node. It changes nothing.
pub(crate) async fn inspect_postgres(pool: &PgPool) -> anyhow::Result<(bool, bool)> {
    let mut connection = pool.connect_options().connect().await?;
    let version = schema_version(&mut connection).await?;
    let used = "SELECT FROM teams UNION ALL SELECT FROM nodes LIMIT 1";
    let is_used = version >= FIRST_WITH_NODES && connection.fetch_optional(used).await?.is_some();
    Ok((postgres_migrator().iter().all(|it| it.version <= version), is_used))
}

fn postgres_migrator() -> Migrator {
    let parts = [sqlx::migrate!(), sqlx::migrate!("migrations/postgres")];
    Migrator::with_migrations(parts.iter().flat_map(Migrator::iter).cloned().collect())
}

/// It is 0 for an empty database.
async fn schema_version(connection: &mut PgConnection) -> sqlx::Result<i64> {
    let exists = "SELECT WHERE to_regclass('_sqlx_migrations') IS NOT NULL";
    if connection.fetch_optional(exists).await?.is_none() {
        return Ok(0);
    }
    let last = "SELECT COALESCE(MAX(version), 0) FROM _sqlx_migrations";
    sqlx::query_scalar(last).fetch_one(connection).await
}

pub(crate) async fn postgres_version(pool: &PgPool) -> Result<String> {
    let mut connection = pool.connect_options().connect().await?;
    Ok(sqlx::query_scalar("SHOW server_version").fetch_one(&mut connection).await?)
}

fn explain_migration(result: Result<(), MigrateError>) -> anyhow::Result<()> {
    match result {
        Err(MigrateError::VersionMissing(version)) => {
            bail!("it is from a newer sandboxd (schema {version}); upgrade this one")
        }
        other => Ok(other?),
    }
}
