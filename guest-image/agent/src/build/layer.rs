//! `GET /layer`: the overlay's upper folder as a tar.

use std::io::{self, BufWriter, Write};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use bytes::Bytes;
use guest_layer::pack;
use tokio::sync::mpsc;

use crate::agent::Agent;
use crate::error::Error;
use crate::process::AGENTS_PROC;

const CHUNK_BYTES: usize = 256 << 10;

pub async fn layer(State(agent): State<Arc<Agent>>) -> Result<Body, Error> {
    let vm = agent.vm.as_ref().ok_or_else(|| Error::invalid("a container can't see its disk"))?;
    let proc = if std::fs::exists(AGENTS_PROC).unwrap_or(false) { AGENTS_PROC } else { "/proc" };
    let upper = PathBuf::from(format!("{proc}/self/fd/{}/", vm.upper.as_raw_fd()));
    let (sender, mut chunks) = mpsc::channel(2);
    tokio::task::spawn_blocking(move || {
        if let Err(error) =
            pack(&upper, BufWriter::with_capacity(CHUNK_BYTES, Chunks(sender.clone())))
        {
            // This breaks the connection, so that half a layer can't pass for a whole one.
            eprintln!("packing the layer: {error}");
            let _ = sender.blocking_send(Err(error));
        }
    });
    Ok(Body::from_stream(futures_util::stream::poll_fn(move |context| chunks.poll_recv(context))))
}

struct Chunks(mpsc::Sender<io::Result<Bytes>>);

impl Write for Chunks {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0
            .blocking_send(Ok(Bytes::copy_from_slice(bytes)))
            .map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
