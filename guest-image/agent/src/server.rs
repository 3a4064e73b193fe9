//! Accepts HTTP connections.

use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpSocket};
use tokio_util::sync::CancellationToken;

/// What one connection may buffer each way. It also bounds a request's head.
const BUFFER_BYTES: usize = 256 << 10;

pub fn listen(address: Ipv4Addr, port: u16) -> Result<TcpListener> {
    let socket = TcpSocket::new_v4()?;
    // Accepted sockets inherit both. Keepalive finds the streams of a daemon that has died.
    socket.set_nodelay(true)?;
    socket.set_keepalive(true)?;
    // They inherit this too. In a container, output that nobody reads waits in the host's memory.
    socket.set_send_buffer_size(256 << 10)?;
    socket
        .bind((address, port).into())
        .and_then(|()| socket.listen(1024))
        .with_context(|| format!("listening on {address}:{port}"))
}

/// `admit` says, by a peer's address, until when it is served, if at all.
pub async fn serve(
    listener: &TcpListener,
    app: Router,
    admit: impl Fn(IpAddr) -> Option<CancellationToken>,
) -> Infallible {
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            // Out of descriptors or memory. Neither lasts, and init must not exit.
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let Some(lifetime) = admit(peer.ip()) else {
            continue;
        };
        let connection = http1::Builder::new()
            .max_buf_size(BUFFER_BYTES)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(stream), TowerToHyperService::new(app.clone()));
        tokio::spawn(lifetime.run_until_cancelled_owned(connection.with_upgrades()));
    }
}
