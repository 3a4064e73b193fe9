//! The routes that only the daemon calls. `guest_protocol` lists them.

use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use anyhow::Context;
use axum::extract::{DefaultBodyLimit, Path, Request, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::future::OptionFuture;
use guest_protocol::{
    GATEWAY_IP, Identity, JournalEntry, NextTimer, Root, SANDBOX_ID_VARIABLE, Sample, Settle, Trim,
    Trimmed, Wake,
};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::spawn_blocking;

use crate::agent::Agent;
use crate::error::{Code, Error};
use crate::identity::set_clock;
use crate::volumes::Connection;
use crate::{build, compare, idle, server};

/// Once the guest has a volume, this moves to a thread of its own. The main thread may then wait for
/// that volume, as when it closes a file, and only a call from the daemon would end such a wait.
pub async fn serve(listener: TcpListener, agent: Arc<Agent>) -> std::io::Result<Infallible> {
    let daemon_only = |peer| (peer == GATEWAY_IP).then(Default::default);
    let first_mount = OptionFuture::from(agent.vm.as_ref().map(|vm| vm.volumes.first_mount()));
    tokio::select! {
        biased;
        Some(()) = first_mount => {}
        never = server::serve(&listener, router(agent.clone()), daemon_only) => match never {},
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = listener.into_std()?;
    let listener = (runtime.enter(), TcpListener::from_std(listener)?).1;
    let serve = async move { server::serve(&listener, router(agent), daemon_only).await };
    std::thread::Builder::new().spawn(move || runtime.block_on(serve))?;
    std::future::pending().await
}

fn router(agent: Arc<Agent>) -> Router {
    Router::new()
        .route("/ready", get(StatusCode::NO_CONTENT))
        .route("/root", post(root))
        .route("/identity", post(identity))
        .route("/settle", post(quiesce))
        .route("/wake", post(wake))
        .route("/next-timer", get(next_timer))
        .route("/trim", post(trim))
        .route("/metrics", get(metrics))
        .route("/journal", get(journal))
        .route("/tunnel/{port}", get(tunnel))
        .route("/mounts", get(mount_failures))
        .route("/mounts/{index}/{connection}", get(connect_mount))
        .route("/copy", post(build::copy))
        .route("/layer", get(build::layer))
        .route("/listings", post(compare::listings))
        .route("/contents", post(compare::contents))
        .layer(DefaultBodyLimit::disable())
        .with_state(agent)
}

async fn root(
    State(agent): State<Arc<Agent>>,
    Json(root): Json<Root>,
) -> Result<StatusCode, Error> {
    done(agent.complete_root(root))
}

async fn identity(
    State(agent): State<Arc<Agent>>,
    Json(identity): Json<Identity>,
) -> Result<StatusCode, Error> {
    let systemd = agent.systemd.as_ref().filter(|_| !identity.is_for_reading);
    let mounts = identity.mounts.clone();
    agent.vm.iter().for_each(|vm| vm.volumes.disconnect());
    let applied = agent.apply_identity(identity);
    if let Some(vm) = &agent.vm {
        vm.volumes.set_mounts(mounts, &agent.journal).await;
        vm.quiescer.release().await;
    }
    // It reads the clock, the host name and the machine id as it starts.
    if let Some(systemd) = systemd {
        systemd.start(&agent.processes.reaper, agent.journal.clone()).await;
    }
    done(applied)
}

async fn quiesce(
    State(agent): State<Arc<Agent>>,
    Json(settle): Json<Settle>,
) -> Result<StatusCode, Error> {
    // A container is stopped and flushed from outside, and has the host's clock.
    let Some(vm) = &agent.vm else {
        return done(Ok(()));
    };
    if agent.identity().is_ok_and(|identity| !identity.env.contains_key(SANDBOX_ID_VARIABLE)) {
        vm.trimmer.note_template().map_err(|error| Error::io("reading meminfo", error))?;
    }
    done(vm.quiescer.quiesce(settle.whole).await.context("flushing the disk"))?;
    if vm.quiescer.is_quiescing() {
        vm.volumes.hold().await;
    }
    done(Ok(()))
}

async fn wake(
    State(agent): State<Arc<Agent>>,
    Json(wake): Json<Wake>,
) -> Result<StatusCode, Error> {
    let Some(vm) = &agent.vm else {
        return done(Ok(()));
    };
    let set = set_clock(wake.unix_nanos);
    vm.volumes.release();
    vm.quiescer.release().await;
    done(set)
}

async fn next_timer() -> Result<Json<NextTimer>, Error> {
    let next = spawn_blocking(idle::next_timer).await.map_err(std::io::Error::other).flatten();
    next.map(Json).map_err(|error| Error::io("listing timers", error))
}

async fn trim(
    State(agent): State<Arc<Agent>>,
    Json(trim): Json<Trim>,
) -> Result<Json<Trimmed>, Error> {
    // The host sees which of a container's pages are free.
    let trim =
        move || agent.vm.as_ref().map_or(Ok(Trimmed { bytes: 0 }), |vm| vm.trimmer.trim(trim));
    let trimmed = spawn_blocking(trim).await.map_err(std::io::Error::other).flatten();
    trimmed.map(Json).map_err(|error| Error::io("clearing free memory", error))
}

fn done(result: anyhow::Result<()>) -> Result<StatusCode, Error> {
    result
        .map(|()| StatusCode::NO_CONTENT)
        .map_err(|error| Error::new(Code::Internal, format!("{error:#}")))
}

async fn metrics(State(agent): State<Arc<Agent>>) -> Result<Json<Vec<Sample>>, Error> {
    let history = agent.metrics.history();
    history.map(Json).map_err(|error| Error::io("sampling", error))
}

async fn journal(State(agent): State<Arc<Agent>>) -> Json<Vec<JournalEntry>> {
    Json(agent.journal.entries())
}

/// Connects the daemon to a server that listens only on loopback, as most development servers do.
async fn tunnel(Path(port): Path<u16>, request: Request) -> Result<impl IntoResponse, Error> {
    let loopback = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()];
    let addresses = loopback.map(|ip| SocketAddr::new(ip, port));
    let mut server = TcpStream::connect(&addresses[..])
        .await
        .and_then(|server| server.set_nodelay(true).map(|()| server))
        .map_err(|error| Error::new(Code::NotFound, error))?;
    tokio::spawn(async move {
        if let Ok(daemon) = hyper::upgrade::on(request).await {
            // Either side learns of a failure when its connection closes.
            let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(daemon), &mut server).await;
        }
    });
    Ok(switching_protocols())
}

async fn mount_failures(State(agent): State<Arc<Agent>>) -> Json<Vec<Option<String>>> {
    Json(agent.vm.as_ref().map(|vm| vm.volumes.failures()).unwrap_or_default())
}

async fn connect_mount(
    State(agent): State<Arc<Agent>>,
    Path((index, connection)): Path<(usize, Connection)>,
    request: Request,
) -> Result<impl IntoResponse, Error> {
    let mount = agent.vm.as_ref().and_then(|vm| vm.volumes.get(index));
    let mount = mount.ok_or_else(|| Error::new(Code::NotFound, "there is no such mount"))?;
    tokio::spawn(async move {
        // The daemon learns of a failure when its connection closes.
        let upgraded = hyper::upgrade::on(request).await.ok()?;
        let parts = upgraded.downcast::<TokioIo<TcpStream>>().ok()?;
        mount.connect(connection, parts.io.into_inner().into_std().ok()?).ok()
    });
    Ok(switching_protocols())
}

fn switching_protocols() -> impl IntoResponse {
    let headers = [(header::CONNECTION, "upgrade"), (header::UPGRADE, "tcp")];
    (StatusCode::SWITCHING_PROTOCOLS, headers)
}
