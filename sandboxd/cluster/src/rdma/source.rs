//! The pager's side: one connection, for one artifact on one node.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use bytes::Bytes;
use hyper::Request;
use sandboxd_rdma::{Device, Read, Reader};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use super::{GRANT_TIME, Grant};
use crate::chunk::{self, BLOCK, BLOCK_BYTES, Blocks, CHUNK, MAX_PIECE_BYTES, TABLE_BYTES};
use crate::peers::Peers;
use crate::source::{Source, Wanted};

/// A guest may be waiting, and TCP needs no grant.
const GRANT_TIMEOUT: Duration = Duration::from_secs(2);
/// After a failure, other files of the artifact don't try for this long.
const REST: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct RdmaSource {
    device: Arc<Device>,
    peers: Peers,
    address: String,
    artifact: String,
    state: Arc<Mutex<State>>,
}

#[derive(Debug, Default)]
struct State {
    connection: Option<Connection>,
    failed_at: Option<Instant>,
}

#[derive(Debug)]
struct Connection {
    reader: Reader,
    grant: Grant,
    asked_at: Instant,
}

impl RdmaSource {
    pub fn new(device: Arc<Device>, peers: Peers, address: String, artifact: String) -> Self {
        Self { device, peers, address, artifact, state: Arc::default() }
    }

    async fn connect(&self) -> Result<Connection> {
        let (device, asked_at) = (self.device.clone(), Instant::now());
        let reader = spawn_blocking(move || Reader::new(&device, MAX_PIECE_BYTES)).await??;
        let request = Request::post(format!("/peer/v1/rdma/{}", self.artifact));
        let request = request.body(serde_json::to_vec(&reader.endpoint()?)?.into())?;
        let answer = self.peers.ask(&self.address, request, GRANT_TIMEOUT).await?;
        let grant: Grant = serde_json::from_slice(&answer)?;
        // This waits while the kernel resolves the other side's address.
        let connect = move || {
            reader.connect(&grant.responder).map(|()| Connection { reader, grant, asked_at })
        };
        spawn_blocking(connect).await?
    }
}

impl State {
    fn fail(&mut self, address: &str, error: &anyhow::Error) {
        tracing::info!("TCP takes the place of RDMA to {address}: {error:#}");
        *self = Self { connection: None, failed_at: Some(Instant::now()) };
    }
}

#[async_trait]
impl Source for RdmaSource {
    fn kind(&self) -> &'static str {
        "rdma"
    }

    async fn fetch(&self, Wanted { file, chunk, blocks, .. }: Wanted<'_>) -> Result<Bytes> {
        let mut state = self.state.clone().lock_owned().await;
        ensure!(state.failed_at.is_none_or(|at| at.elapsed() > REST), "it has failed lately");
        if state.connection.as_ref().is_none_or(|it| it.asked_at.elapsed() > GRANT_TIME * 3 / 4) {
            let connected = self.connect().await;
            state.connection = Some(connected.inspect_err(|it| state.fail(&self.address, it))?);
        }
        let (file, address) = (file.to_owned(), self.address.clone());
        let read = move || {
            let connection = state.connection.as_mut().expect("it has just been checked");
            connection.read(&file, chunk, blocks).inspect_err(|error| state.fail(&address, error))
        };
        Ok(spawn_blocking(read).await??.into())
    }
}

impl Connection {
    /// Reads the chunk's table, and then those of the blocks that hold data.
    fn read(&mut self, file: &str, chunk: u64, blocks: Blocks) -> Result<Vec<u8>> {
        let keys = self.grant.files.get(file).context("the grant lacks the file")?;
        let run = keys.data.iter().find(|(run, _)| run.contains(&(chunk * CHUNK)));
        let (run, key) = run.context("the grant lacks the chunk")?;
        let offset = chunk * TABLE_BYTES as u64;
        let table = Read { key: keys.tables, offset, bytes: TABLE_BYTES.try_into()? };
        let table = self.reader.read(&[table])?.try_into()?;
        chunk::cut_with(chunk, &table, blocks, |offsets, room| {
            let mut reads = Vec::new();
            for adjacent in offsets.chunk_by(|one, next| one + BLOCK == *next) {
                // Only the file's last block can be short.
                let (offset, whole) = (adjacent[0], (adjacent.len() * BLOCK_BYTES) as u64);
                let bytes = whole.min(run.end.saturating_sub(offset)).try_into()?;
                reads.push(Read { key: *key, offset, bytes });
            }
            let data = self.reader.read(&reads)?;
            room[..data.len()].copy_from_slice(data);
            Ok(())
        })
    }
}
