//! Connections to either database, and the running of statements on them.

use std::io;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use sqlx::migrate::MigrateError;
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{AssertSqlSafe, PgPool, SqlitePool};

use crate::sql::{Column, Row, Sql, Value};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A cut link gives no error of its own.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
/// The server gives up first, so that nothing commits long after its caller was told that it
/// failed, and no node that is cut off keeps a lock.
const SERVER_TIMEOUTS: [(&str, &str); 2] =
    [("statement_timeout", "10s"), ("idle_in_transaction_session_timeout", "5s")];

/// In an error's chain, this says that the call may work later. A write may have been made.
#[derive(Debug, thiserror::Error)]
#[error("the database is not available")]
pub struct Unavailable;

#[derive(Clone, Debug)]
pub(crate) enum Pool {
    Sqlite(SqlitePool),
    Postgres(PgPool),
}

macro_rules! query {
    ($sql:expr, $text:expr) => {
        $sql.values.into_iter().fold(sqlx::query(AssertSqlSafe($sql.text)), |query, value| {
            match value {
                Value::Int(number) => query.bind(number),
                Value::Text(text) => query.bind(text.map($text)),
                Value::Bool(truth) => query.bind(truth),
            }
        })
    };
}

macro_rules! transact {
    ($pool:expr, $statements:expr, $text:expr) => {
        async {
            let (mut transaction, mut counts) = ($pool.begin().await?, Vec::new());
            for sql in $statements {
                counts.push(query!(sql, $text).execute(&mut *transaction).await?.rows_affected());
            }
            transaction.commit().await.map(|()| counts)
        }
    };
}

fn postgres_options(url: &str) -> Result<PgConnectOptions> {
    ensure!(
        url.starts_with("postgres://") || url.starts_with("postgresql://"),
        "database_url must be like postgres://user:password@host/database"
    );
    let options: PgConnectOptions = url.parse().context("reading database_url")?;
    Ok(options.application_name("sandboxd").options(SERVER_TIMEOUTS))
}

pub(crate) async fn postgres_version(url: &str) -> Result<String> {
    let options = postgres_options(url)?;
    let ask = async {
        let mut connection = sqlx::ConnectOptions::connect(&options).await?;
        sqlx::query_scalar("SHOW server_version").fetch_one(&mut connection).await
    };
    Ok(tokio::time::timeout(ANSWER_TIMEOUT, ask).await.context(Unavailable)??)
}

impl Pool {
    pub async fn sqlite(path: &Path, sync: SqliteSynchronous, connections: u32) -> Result<Self> {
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
        Ok(Self::Sqlite(pool.connect_with(options).await?))
    }

    pub fn postgres(url: &str, connections: u32) -> Result<Self> {
        let pool = PgPoolOptions::new().acquire_timeout(CONNECT_TIMEOUT);
        Ok(Self::Postgres(
            pool.max_connections(connections).connect_lazy_with(postgres_options(url)?),
        ))
    }

    pub async fn migrate(&self) -> Result<()> {
        let migrated = match self {
            Self::Sqlite(pool) => sqlx::migrate!().run(pool).await,
            Self::Postgres(pool) => {
                // The pool would try until its time is up, and then not say why it failed.
                let mut connection =
                    sqlx::ConnectOptions::connect(&*pool.connect_options()).await?;
                sqlx::query("SET statement_timeout = 0").execute(&mut connection).await?;
                sqlx::migrate!().run(&mut connection).await
            }
        };
        match migrated {
            Err(MigrateError::VersionMissing(version)) => {
                bail!("it is from a newer sandboxd (schema {version}); upgrade this one")
            }
            other => Ok(other?),
        }
    }

    /// Returns how many rows it changed.
    pub async fn run(&self, sql: Sql) -> Result<u64> {
        Ok(match self {
            Self::Sqlite(pool) => {
                locally(query!(sql, as_it_is).execute(pool)).await?.rows_affected()
            }
            Self::Postgres(pool) => {
                remotely(query!(sql, without_nul).execute(pool)).await?.rows_affected()
            }
        })
    }

    /// The same, but it is never made long after its caller was told that it failed, as it might
    /// be if the link held it up.
    pub async fn run_in_time(&self, sql: Sql) -> Result<u64> {
        match self {
            Self::Sqlite(_) => self.run(sql).await,
            Self::Postgres(_) => Ok(self.transact(vec![sql]).await?[0]),
        }
    }

    /// Runs all or none, and returns how many rows each changed.
    pub async fn transact(&self, statements: Vec<Sql>) -> Result<Vec<u64>> {
        match self {
            Self::Sqlite(pool) => locally(transact!(pool, statements, as_it_is)).await,
            Self::Postgres(pool) => remotely(transact!(pool, statements, without_nul)).await,
        }
    }

    /// The same, for as long as it takes.
    pub async fn transact_slowly(&self, statements: Vec<Sql>) -> Result<Vec<u64>> {
        match self {
            Self::Sqlite(_) => self.transact(statements).await,
            Self::Postgres(pool) => Ok(transact!(pool, statements, without_nul).await?),
        }
    }

    pub async fn all<T>(&self, sql: Sql, decode: impl Fn(&Row) -> Result<T>) -> Result<Vec<T>> {
        match self {
            Self::Sqlite(pool) => {
                let rows = query!(sql, as_it_is).fetch_all(pool).await?;
                rows.into_iter().map(|row| decode(&Row::Sqlite(row))).collect()
            }
            Self::Postgres(pool) => {
                let rows = remotely(query!(sql, without_nul).fetch_all(pool)).await?;
                rows.into_iter().map(|row| decode(&Row::Postgres(row))).collect()
            }
        }
    }

    pub async fn one<T>(&self, sql: Sql, decode: impl Fn(&Row) -> Result<T>) -> Result<Option<T>> {
        Ok(self.all(sql, decode).await?.pop())
    }

    /// The column `id` of each row.
    pub async fn ids<T: Column, C: FromIterator<T>>(&self, sql: Sql) -> Result<C> {
        Ok(self.all(sql, |row| row.get("id")).await?.into_iter().collect())
    }

    pub async fn id<T: Column>(&self, sql: Sql) -> Result<Option<T>> {
        self.one(sql, |row| row.get("id")).await
    }

    /// The column `count` of the one row.
    pub async fn count(&self, sql: Sql) -> Result<u32> {
        Ok(self.one(sql, |row| row.get("count")).await?.unwrap_or(0))
    }
}

fn as_it_is(text: String) -> String {
    text
}

/// PostgreSQL's text can't hold one. JSON escapes it, so this is for logs and for wrong ids.
fn without_nul(text: String) -> String {
    text.replace('\0', "\u{fffd}")
}

/// A full disk gets the same kind of error as it does in any other write.
async fn locally<T>(work: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
    const SQLITE_FULL: &str = "13";
    work.await.map_err(|error| match error.as_database_error().and_then(|it| it.code()) {
        Some(code) if code == SQLITE_FULL => {
            io::Error::new(io::ErrorKind::StorageFull, error.to_string()).into()
        }
        _ => error.into(),
    })
}

async fn remotely<T>(work: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
    let late = |_| anyhow!("it gave no answer in {ANSWER_TIMEOUT:?}").context(Unavailable);
    tokio::time::timeout(ANSWER_TIMEOUT, work).await.map_err(late)?.map_err(|error| {
        let may_pass = match &error {
            // The link, a deadlock, a lack of resources, a shutdown or a timeout, and a standby.
            sqlx::Error::Database(error) => error.code().is_some_and(|code| {
                ["08", "40", "53", "57", "25"].iter().any(|class| code.starts_with(class))
            }),
            sqlx::Error::Io(_) | sqlx::Error::Tls(_) | sqlx::Error::PoolTimedOut => true,
            _ => false,
        };
        if may_pass { anyhow!(error).context(Unavailable) } else { error.into() }
    })
}
