//! Real SQLite behind a backend that delays calls and makes them fail.
//!
//! A paused clock jumps ahead whenever all tasks wait, even if they wait for another thread. So
//! each statement runs on a second runtime, and blocks the simulation's thread until it is done.

use std::path::Path;
use std::sync::{Arc, mpsc};

use anyhow::anyhow;
use async_trait::async_trait;
use sandboxd_store::backend::{Backend, Row, Sql, open_sqlite};
use sandboxd_store::{Error, Result, Store, TeamId};
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::time::sleep;

use crate::world::World;

/// The second runtime, and a migrated database with one team, which each seed copies.
pub struct Sqlite {
    runtime: Runtime,
    empty: Vec<u8>,
    pub team: TeamId,
}

#[derive(Clone, Debug)]
pub struct Connection {
    runtime: Handle,
    backend: Arc<dyn Backend>,
}

#[derive(Debug)]
pub struct Faulty {
    pub connection: Connection,
    pub world: Arc<World>,
}

impl Sqlite {
    pub fn new() -> Self {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_time().build().unwrap();
        let folder = tempfile::tempdir().unwrap();
        let (path, key) = (folder.path().join("db"), Store::generate_key());
        let team = runtime.block_on(async {
            let store = Store::open(&path).await.unwrap();
            store.add_key("team", &key).await.unwrap();
            let team = store.key(key.as_bytes()).await.unwrap().unwrap().team_id;
            store.close().await;
            team
        });
        Self { runtime, empty: std::fs::read(path).unwrap(), team }
    }

    pub fn create(&self, path: &Path) -> Connection {
        std::fs::write(path, &self.empty).unwrap();
        let backend = Arc::new(self.runtime.block_on(open_sqlite(path)).unwrap());
        Connection { runtime: self.runtime.handle().clone(), backend }
    }
}

impl Connection {
    fn block_on<T, F>(&self, call: impl FnOnce(Arc<dyn Backend>) -> F) -> T
    where
        T: Send + 'static,
        F: Future<Output = T> + Send + 'static,
    {
        let (call, (sender, result)) = (call(self.backend.clone()), mpsc::channel());
        self.runtime.spawn(async move { sender.send(call.await) });
        result.recv().unwrap()
    }

    pub fn disconnect(&self) {
        self.block_on(|it| async move { it.close().await });
    }
}

/// With no delay and no fault, for the checks.
#[async_trait]
impl Backend for Connection {
    async fn execute(&self, sql: Sql) -> Result<u64> {
        self.block_on(|it| async move { it.execute(sql).await })
    }

    async fn transact(&self, statements: Vec<Sql>) -> Result<Vec<u64>> {
        self.block_on(|it| async move { it.transact(statements).await })
    }

    async fn fetch(&self, sql: Sql) -> Result<Vec<Row>> {
        self.block_on(|it| async move { it.fetch(sql).await })
    }

    async fn close(&self) {
        self.disconnect();
    }
}

impl Faulty {
    async fn write<T>(
        &self,
        may_be_unsure: bool,
        write: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let (world, faults) = (&self.world, self.world.faults);
        sleep(world.delay(20)).await;
        if world.fails(faults.database, 8) {
            world.note("write to the database failed", "");
            return Err(match faults.unsure_writes {
                true => Error::Unavailable(anyhow!("the link is down")),
                false => Error::DiskFull("the disk is full".into()),
            });
        }
        let written = write.await;
        sleep(world.delay(20)).await;
        if world.fails(faults.unsure_writes && may_be_unsure, 8) {
            world.note("write to the database only seemed to fail", "");
            return Err(Error::Unavailable(anyhow!("the answer was lost")));
        }
        written
    }
}

#[async_trait]
impl Backend for Faulty {
    async fn execute(&self, sql: Sql) -> Result<u64> {
        // A row whose insert only seemed to fail is found by a cluster's node, which isn't here.
        self.write(sql.text.starts_with("UPDATE"), self.connection.execute(sql)).await
    }

    async fn transact(&self, statements: Vec<Sql>) -> Result<Vec<u64>> {
        let may_be_unsure = statements[0].text.starts_with("UPDATE");
        self.write(may_be_unsure, self.connection.transact(statements)).await
    }

    async fn fetch(&self, sql: Sql) -> Result<Vec<Row>> {
        let rows = self.connection.fetch(sql).await;
        sleep(self.world.delay(10)).await;
        match self.world.fails(self.world.faults.unsure_writes, 2) {
            true => Err(Error::Unavailable(anyhow!("the link is down"))),
            false => rows,
        }
    }

    async fn close(&self) {}
}
