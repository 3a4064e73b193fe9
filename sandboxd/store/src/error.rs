//! Why a call to the database failed.

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// PostgreSQL could not be reached, or gave up. The call may work later, and if it was a write,
    /// the write may have been made.
    #[error("the database is not available: {0:#}")]
    Unavailable(anyhow::Error),
    /// SQLite's disk is full. Nothing was written.
    #[error("{0}")]
    DiskFull(String),
    /// The change clashes with what the database holds. Nothing was written.
    #[error("{0}")]
    Conflict(String),
    #[error("{0:#}")]
    Other(anyhow::Error),
}

impl Error {
    pub fn is_unavailable(&self) -> bool {
        matches!(self, Self::Unavailable(_))
    }
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        Self::Other(error)
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::Other(error.into())
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        Self::Other(error.into())
    }
}

pub(crate) fn of_sqlite(error: sqlx::Error) -> Error {
    const SQLITE_FULL: &str = "13";
    match error.as_database_error().and_then(|it| it.code()) {
        Some(code) if code == SQLITE_FULL => Error::DiskFull(error.to_string()),
        _ => error.into(),
    }
}

pub(crate) fn of_postgres(error: sqlx::Error) -> Error {
    /// The classes for a broken link, a deadlock, a lack of resources, a shutdown or a timeout, and
    /// a read-only standby.
    const TRANSIENT: [&str; 5] = ["08", "40", "53", "57", "25"];
    let is_transient = match &error {
        sqlx::Error::Database(error) => {
            error.code().is_some_and(|code| TRANSIENT.iter().any(|class| code.starts_with(class)))
        }
        sqlx::Error::Io(_) | sqlx::Error::Tls(_) | sqlx::Error::PoolTimedOut => true,
        _ => false,
    };
    if is_transient { Error::Unavailable(error.into()) } else { error.into() }
}
