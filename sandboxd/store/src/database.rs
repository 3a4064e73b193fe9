//! Runs statements on a backend within a time limit, and decodes their rows.

use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;

use crate::backend::Backend;
use crate::error::{Error, Result};
use crate::sql::{Column, Row, Sql};

/// A cut link gives no error of its own, so we stop waiting after this long.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone, Debug)]
pub(crate) struct Database {
    pub backend: Arc<dyn Backend>,
    /// Whether it is reached over a network.
    pub is_remote: bool,
}

impl Database {
    pub fn local(backend: impl Backend + 'static) -> Self {
        Self { backend: Arc::new(backend), is_remote: false }
    }

    pub fn remote(backend: impl Backend + 'static) -> Self {
        Self { backend: Arc::new(backend), is_remote: true }
    }

    /// Returns how many rows the statement changed.
    pub async fn run(&self, sql: Sql) -> Result<u64> {
        self.timed(self.backend.execute(sql)).await
    }

    /// Like [`Self::run`], for a write that must not take effect long after its caller was told
    /// that it failed. A statement that the network has held up might. A transaction can't, since
    /// the server drops it when it has been idle.
    pub async fn run_promptly(&self, sql: Sql) -> Result<u64> {
        if self.is_remote { Ok(self.transact(vec![sql]).await?[0]) } else { self.run(sql).await }
    }

    /// Runs all of the statements or none, and returns how many rows each changed.
    pub async fn transact(&self, statements: Vec<Sql>) -> Result<Vec<u64>> {
        self.timed(self.backend.transact(statements)).await
    }

    pub async fn all<T>(&self, sql: Sql, decode: impl Fn(&Row) -> Result<T>) -> Result<Vec<T>> {
        self.timed(self.backend.fetch(sql)).await?.iter().map(decode).collect()
    }

    pub async fn one<T>(&self, sql: Sql, decode: impl Fn(&Row) -> Result<T>) -> Result<Option<T>> {
        Ok(self.all(sql, decode).await?.pop())
    }

    /// Returns the column `id` of each row.
    pub async fn ids<T: Column, C: FromIterator<T>>(&self, sql: Sql) -> Result<C> {
        Ok(self.all(sql, |row| row.get("id")).await?.into_iter().collect())
    }

    pub async fn id<T: Column>(&self, sql: Sql) -> Result<Option<T>> {
        self.one(sql, |row| row.get("id")).await
    }

    /// Returns the column `count` of the only row.
    pub async fn count(&self, sql: Sql) -> Result<u32> {
        Ok(self.one(sql, |row| row.get("count")).await?.unwrap_or(0))
    }

    async fn timed<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        if self.is_remote { with_timeout(work).await } else { work.await }
    }
}

pub(crate) async fn with_timeout<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| Error::Unavailable(anyhow!("it gave no answer in {ANSWER_TIMEOUT:?}"));
    tokio::time::timeout(ANSWER_TIMEOUT, work).await.map_err(late)?
}
