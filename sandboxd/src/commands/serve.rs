//! `sandboxd serve`.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::future::OptionFuture;
use hyper::http::uri::Authority;
use sandboxd_cluster::{Cluster, Expelled};
use sandboxd_common::{Membership, Stop};
use sandboxd_runtime::{Choice, Selection};
use sandboxd_server::{self as server, App, Keys, Limiter};
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};

use super::{allow_many_files, require_root};
use crate::config::{Config, HostOptions, PAGER_UID};
use crate::daemon::{Daemon, Options};
use crate::data_dir::{DataDir, Endpoint};
use crate::helper;
use crate::identity::Identity;
use crate::logging::LogFormat;
use crate::runtimes::Runtimes;
use crate::{encryption, heap, tls};

pub const CONTAINER_HINT: &str =
    "for code that you trust with this host's kernel, `--runtime container` runs at native speed";

#[derive(Debug, clap::Args)]
pub struct Serve {
    #[command(flatten)]
    options: HostOptions,
    /// The address and port of the API and the proxy [default: 127.0.0.1:3000]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<SocketAddr>,
    /// On SIGINT or SIGTERM, leave sandboxes running for the next start to adopt, and don't pause
    /// them. They are still paused when systemd is shutting the host down
    #[arg(long)]
    keep_sandboxes: bool,
    /// Build the stock templates anew. Sandboxes and snapshots keep the build that they have
    #[arg(long)]
    rebuild_templates: bool,
    #[arg(long, value_enum, default_value_t)]
    log_format: LogFormat,
}

impl Serve {
    pub fn run(self) -> Result<()> {
        let mut config = self.options.load()?;
        config.listen = self.listen.unwrap_or(config.listen);
        require_root()?;
        let exporters = config.otlp.start()?;
        self.log_format.install_exporting(exporters.as_ref());
        allow_many_files()?;

        let host = config.host();
        let selection = host.select(config.runtime)?;
        let selection = selection.offering(config.start.restore, config.start.root)?;
        let (data, _lock) = DataDir::claim(&config.data_dir)?;
        // A port that is taken should fail now, not after the first build.
        let socket =
            bind(config.listen).with_context(|| format!("listening on {}", config.listen))?;
        match selection {
            Selection::Qemu { kvm: true, .. } if config.runtime == Choice::Auto => {
                tracing::warn!("using {selection}")
            }
            _ => tracing::info!("using {selection}"),
        }
        for why in selection.check_kernel() {
            tracing::warn!("{why}");
        }
        if selection.is_emulated() {
            tracing::warn!(
                "emulation is for development: it is slow, and QEMU does not count it as a \
                 security boundary"
            );
            if config.runtime == Choice::Auto {
                tracing::info!("{CONTAINER_HINT}");
            }
        }
        let runtimes = Runtimes::open(&config, &host, &selection)?;

        heap::limit_slack();
        let tokio = tokio::runtime::Runtime::new()?;
        let served = tokio.block_on(self.serve(config, &data, runtimes, socket));
        // An image build may still be running on a thread. Its programs die with this process.
        tokio.shutdown_background();
        served
    }

    async fn serve(
        &self,
        config: Config,
        data: &DataDir,
        runtimes: Runtimes,
        socket: TcpSocket,
    ) -> Result<()> {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        // If this fails, it must do so before the database is migrated.
        let listen_for_peers = |_| {
            let address = config.cluster.bind_address()?;
            bind(address).with_context(|| format!("listening on {address} (cluster.listen)"))
        };
        let peers = config.database_url.as_ref().map(listen_for_peers).transpose()?;
        let encryption_keys = encryption::Keys::read(data, &config, config.database_url.is_some())?;
        let (store, identity) = Identity::open_store(data, &config).await?;
        encryption_keys.unlock(data, &store).await?;
        data.ensure_first_key(&store).await?;
        if self.rebuild_templates {
            store.forget_captured_templates(true).await?;
        }
        let mut endpoint = endpoint(&config, socket.local_addr()?);
        let host = endpoint.domain.parse::<Authority>()?.host().to_ascii_lowercase();
        let host = host.trim_end_matches('.');
        let mut signing_key = sandboxd_store::random_bytes();
        if identity.is_some() {
            let secret =
                store.shared_secret("uploads", &sandboxd_store::random_hex::<32>()).await?;
            signing_key = blake3::hash(secret.as_bytes()).into();
        }
        let operator_key = blake3::derive_key("sandboxd operator key", &signing_key);
        let operator_key = blake3::Hash::from(operator_key).to_string();
        data.save_operator_key(&operator_key)?;
        let (tls, ca_file) = tls::acceptor(&config.tls, host, data, &store).await?;
        endpoint.ca_file = ca_file;
        data.save_endpoint(&endpoint)?;
        let join = identity.map(|identity| {
            Cluster::join(sandboxd_cluster::JoinOptions {
                settings: config.cluster.clone(),
                s3: config.s3.clone(),
                store: store.clone(),
                cluster_id: identity.cluster_id,
                folder_id: identity.folder_id,
                folder: data.cluster(),
                slots: data.slots(),
                hypervisor: runtimes.usual.hypervisor().clone(),
                pager: helper::Pager::launcher(config.first_uid + PAGER_UID, self.log_format),
            })
        });
        let cluster = OptionFuture::from(join).await.transpose().context("joining the cluster")?;
        let (config, log_format) = (&config, self.log_format);
        let options =
            Options { config, data, runtimes, store, cluster, log_format, refusals: None };
        let daemon = Daemon::open(options).await?;

        daemon.tasks.spawn_until_stopped(encryption::encrypt_earlier_rows(daemon.store.clone()));

        let work = async {
            daemon.prepare(config).await?;
            let listener: TcpListener =
                socket.listen(4096).with_context(|| format!("listening on {}", config.listen))?;
            let memory = daemon.admission.memory().total_bytes;
            let keys = Keys::load(daemon.store.clone(), operator_key).await?;
            tokio::spawn(keys.clone().keep_fresh());
            let app = Arc::new(App {
                keys,
                store: daemon.store.clone(),
                sandboxes: daemon.sandboxes.clone(),
                scheduler: daemon.scheduler.clone(),
                admission: daemon.admission.clone(),
                templates: daemon.templates.clone(),
                builds: daemon.builds.clone(),
                images: daemon.images.clone(),
                volumes: daemon.volumes.clone(),
                driver: daemon.driver.clone(),
                events: daemon.events.clone(),
                metrics: daemon.metrics.clone(),
                limiter: Limiter::start(&config.clients, memory, daemon.metrics.clone()),
                node: daemon.node.clone(),
                default_retention_seconds: config.pause.retention_seconds.map(Into::into),
                domain: endpoint.domain,
                tls,
                allow_http: config.tls.allow_http,
                staging_folder: crate::backup::Staging::folder_in(&data.backup()),
                signing_key,
            });
            if let Some((socket, node)) = peers.zip(daemon.node.clone()) {
                // Other nodes fetch from this one for as long as it takes to stop.
                tokio::spawn(server::serve_peers(socket.listen(4096)?, app.clone(), node));
            }
            tokio::spawn(heap::keep_trimming());
            daemon.set_ready().await;
            tracing::info!(
                url = endpoint.url,
                "ready; `sandboxd env` prints the settings for clients"
            );
            match server::serve(listener, app).await {}
        };
        let run = async {
            let result = tokio::select! {
                failure = work => failure,
                _ = interrupt.recv() => Ok(()),
                _ = terminate.recv() => Ok(()),
            };
            self.stop(&daemon, result).await
        };
        let Some(node) = &daemon.node else {
            return run.await;
        };
        // Nothing that is frozen can be paused or cleaned, so these two ends are like a crash.
        let stop_is_stuck = async {
            daemon.tasks.stopping().await;
            node.members().lease_lapsed().await;
        };
        let error = tokio::select! {
            result = run => return result,
            () = node.expelled() => sandboxd_jail::kill_all(&data.slots()).await.err().unwrap_or(Expelled.into()),
            () = stop_is_stuck => anyhow!("this node has no lease, so its sandboxes stay frozen for the next start"),
        };
        super::print::complain(&error);
        std::process::exit(1)
    }

    async fn stop(&self, daemon: &Daemon, result: Result<()>) -> Result<()> {
        // A daemon that fails to start must not take the sandboxes that it adopted with it.
        let how = if (self.keep_sandboxes && !is_host_going_down().await) || result.is_err() {
            Stop::KeepSandboxes
        } else {
            Stop::PauseSandboxes
        };
        daemon.stop(how).await;
        let (left_running, paused) = daemon.sandboxes.recount().await;
        if let Some(node) = &daemon.node {
            if how == Stop::PauseSandboxes || left_running == 0 {
                node.finish_uploads().await;
            }
            if left_running == 0 {
                node.leave().await?;
            }
        }
        tracing::info!(left_running, paused, "stopped");
        ensure!(
            how == Stop::KeepSandboxes || left_running == 0,
            "{left_running} sandboxes could not be paused, and run on for the next start to adopt"
        );
        result
    }
}

async fn is_host_going_down() -> bool {
    let ask = || std::process::Command::new("systemctl").arg("is-system-running").output();
    let answer = tokio::task::spawn_blocking(ask).await;
    matches!(answer, Ok(Ok(output)) if output.stdout == b"stopping\n")
}

fn bind(address: SocketAddr) -> std::io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    // Accepted sockets inherit both.
    socket.set_nodelay(true)?;
    socket.set_keepalive(true)?;
    socket.bind(address).map(|()| socket)
}

fn endpoint(config: &Config, mut address: SocketAddr) -> Endpoint {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        });
    }
    let domain = config
        .domain
        .clone()
        .unwrap_or_else(|| format!("{}:{}", config.domain_name(), address.port()));
    Endpoint { url: format!("http://{address}"), domain, ca_file: None }
}
