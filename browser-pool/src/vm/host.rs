//! The daemon's end, which looks to the pool like a browser's service. The VM may be hostile.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use async_trait::async_trait;
use rustix::net::sockopt;
use sandboxd_net::channel::{self, Channel};
use tokio::io::{AsyncWriteExt, copy, copy_bidirectional_with_sizes, sink};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::Budget;
use super::protocol::{Purpose, Refusal, WantedSocket, receive, send, set_reset_on_close};
use crate::wire::{self, Opening, Reply, Request, Responder};

/// These hold for each session, and lie above the service's own limits.
const MAX_SOCKETS: usize = 640;
const MAX_REQUESTS: usize = 96;
/// Clients can't use these places up.
const SPARE_SAVES: usize = 16;
const BUFFER_BYTES: usize = 8 << 10;
const KERNEL_BUFFER_BYTES: usize = 64 << 10;
/// A request that fails because its session has ended may do so a moment before we hear of that.
const END_DELAY: Duration = Duration::from_secs(2);
/// How long a client has to read why it is being disconnected.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);
const GREETING_TIMEOUT: Duration = Duration::from_secs(120);
const LOG_INTERVAL: Duration = Duration::from_millis(100);
const MAX_LINE_CHARS: usize = 2000;

#[async_trait]
pub trait Connector: std::fmt::Debug + Send + Sync {
    /// Connects to the VM's [`PORT`](super::PORT).
    async fn connect(&self) -> io::Result<OwnedFd>;
}

#[derive(Debug)]
pub struct Relay {
    vm: Arc<dyn Connector>,
    budget: Budget,
    control: TcpStream,
    pool: Channel,
}

struct Session {
    vm: Arc<dyn Connector>,
    budget: Budget,
    number: u64,
    daemon: Channel,
}

impl Relay {
    /// Waits until a clone that has its identity is ready. Also returns the pool's channel.
    pub async fn open(vm: Arc<dyn Connector>, budget: Budget) -> Result<(Self, Channel)> {
        let mut control = connect(&*vm, &Purpose::Control).await?;
        let reply: Reply = receive(&mut control).await.context("its VM gave no answer")?;
        reply.map_err(|why| anyhow!(printable(&why)))?;
        let (ours, theirs) = channel::pair()?;
        Ok((Self { vm, budget, control, pool: Channel::new(ours)? }, Channel::new(theirs)?))
    }

    /// Returns when the browser has ended. Dropping it closes all its sockets.
    pub async fn run(mut self) {
        let log = async {
            while let Ok(line) = receive::<String>(&mut self.control).await {
                tracing::info!("its service wrote: {}", printable(&line));
                sleep(LOG_INTERVAL).await;
            }
        };
        let mut sessions = JoinSet::new();
        let accept = async {
            for number in 0.. {
                let Ok((opening, mut fds)) = self.pool.receive().await else { break };
                while sessions.try_join_next().is_some() {}
                if let Some(Ok(daemon)) = fds.pop().map(Channel::new) {
                    sessions.spawn(
                        Arc::new(Session {
                            vm: self.vm.clone(),
                            budget: self.budget.clone(),
                            number,
                            daemon,
                        })
                        .run(opening),
                    );
                }
            }
        };
        tokio::select! {
            () = log => {}
            () = accept => {}
        }
    }
}

impl Session {
    async fn run(self: Arc<Self>, opening: Opening) {
        let mut requests = JoinSet::new();
        let serve = async {
            let purpose = Purpose::Session { session: self.number, opening };
            let mut stream = connect(&*self.vm, &purpose).await?;
            timeout(GREETING_TIMEOUT, receive::<()>(&mut stream)).await??;
            self.daemon.send(&(), &[]).await?;
            let (wanted, refusals) = stream.into_split();
            tokio::try_join!(self.pass_requests(&mut requests), self.open_sockets(wanted, refusals))
        };
        // Either way, one side has ended the session.
        tokio::select! {
            _ = serve => {}
            () = self.daemon.closed() => {}
        }
        self.daemon.shut_down();
        let _ = timeout(CLOSE_TIMEOUT, requests.join_all()).await;
    }

    async fn pass_requests(
        self: &Arc<Self>,
        requests: &mut JoinSet<io::Result<()>>,
    ) -> io::Result<()> {
        loop {
            let (request, responder, client) = wire::next(&self.daemon).await?;
            while requests.try_join_next().is_some() {}
            let spare = if matches!(request, Request::Save) { SPARE_SAVES } else { 0 };
            if requests.len() >= MAX_REQUESTS + spare {
                responder
                    .answer(Err(anyhow!("this sandbox has too many connections to its browser")));
            } else {
                requests.spawn(self.clone().pass_request(request, responder, client));
            }
        }
    }

    async fn pass_request(
        self: Arc<Self>,
        request: Request,
        responder: Responder,
        client: Option<OwnedFd>,
    ) -> io::Result<()> {
        let purpose = Purpose::Request { session: self.number, request };
        let ask = async {
            let mut service = connect(&*self.vm, &purpose).await?;
            io::Result::Ok((receive::<Reply>(&mut service).await?, service))
        };
        let (reply, mut service) = match ask.await {
            Ok(answered) => answered,
            // The requester takes a dropped responder to mean that the session is over.
            Err(error) if timeout(END_DELAY, self.daemon.closed()).await.is_ok() => {
                return Err(error);
            }
            Err(error) => {
                responder.answer(Err(anyhow!("reaching the browser's VM: {error}")));
                return Ok(());
            }
        };
        let client = client.filter(|_| reply.is_ok());
        responder.answer(reply.map(|()| None).map_err(|why| anyhow!(printable(&why))));
        let Some(mut client) = client.map(wire::stream).transpose()? else { return Ok(()) };
        let ((mut from_client, mut to_client), (mut from_service, mut to_service)) =
            (client.split(), service.split());
        let answers = async {
            // The service resets a connection whose input it has left unread.
            let _ = copy(&mut from_service, &mut to_client).await;
            to_client.shutdown().await
        };
        let mut commands = std::pin::pin!(async {
            let _ = copy(&mut from_client, &mut to_service).await;
            let _ = to_service.shutdown().await;
            let _ = copy(&mut from_client, &mut sink()).await;
        });
        let mut answers = std::pin::pin!(answers);
        tokio::select! {
            () = &mut commands => answers.await,
            _ = &mut answers => Ok(timeout(CLOSE_TIMEOUT, commands).await?),
        }
    }

    async fn open_sockets(
        self: &Arc<Self>,
        mut wanted: OwnedReadHalf,
        refusals: OwnedWriteHalf,
    ) -> io::Result<()> {
        let (refusals, mut sockets) = (Arc::new(Mutex::new(refusals)), JoinSet::new());
        loop {
            let next = receive(&mut wanted).await?;
            while sockets.try_join_next().is_some() {}
            if sockets.len() >= MAX_SOCKETS {
                let WantedSocket { number, .. } = next;
                let why = format!("its browser has {MAX_SOCKETS} connections, which is the limit");
                send(&mut *refusals.lock().await, &Refusal { number, why }).await?;
            } else {
                sockets.spawn(self.clone().open_socket(next, refusals.clone()));
            }
        }
    }

    async fn open_socket(
        self: Arc<Self>,
        WantedSocket { number, dial }: WantedSocket,
        refusals: Arc<Mutex<OwnedWriteHalf>>,
    ) -> io::Result<()> {
        let permit = self.budget.take();
        let open = async {
            permit
                .as_ref()
                .ok_or_else(|| io::Error::other("browsers have too many connections"))?;
            let (reply, socket) = wire::ask(&self.daemon, &dial, None).await?;
            reply.map_err(io::Error::other)?;
            let server = wire::stream(socket.ok_or(io::ErrorKind::InvalidData)?)?;
            limit_buffers(&server)?;
            let purpose = Purpose::Socket { session: self.number, number };
            io::Result::Ok((server, connect(&*self.vm, &purpose).await?))
        };
        let (mut server, mut service) = match open.await {
            Ok(both) => both,
            Err(error) => {
                let refusal = Refusal { number, why: error.to_string() };
                return send(&mut *refusals.lock().await, &refusal).await;
            }
        };
        copy_bidirectional_with_sizes(&mut server, &mut service, BUFFER_BYTES, BUFFER_BYTES)
            .await?;
        set_reset_on_close(&server, false).and(set_reset_on_close(&service, false))
    }
}

async fn connect(vm: &dyn Connector, purpose: &Purpose) -> io::Result<TcpStream> {
    let mut stream = wire::stream(vm.connect().await?)?;
    stream.set_nodelay(true)?;
    limit_buffers(&stream)?;
    set_reset_on_close(&stream, true)?;
    send(&mut stream, purpose).await?;
    Ok(stream)
}

/// Both of its ends are on this host, so small buffers don't slow it.
fn limit_buffers(stream: &TcpStream) -> io::Result<()> {
    sockopt::set_socket_recv_buffer_size(stream, KERNEL_BUFFER_BYTES)?;
    Ok(sockopt::set_socket_send_buffer_size(stream, KERNEL_BUFFER_BYTES)?)
}

fn printable(text: &str) -> String {
    text.chars().filter(|it| !it.is_control()).take(MAX_LINE_CHARS).collect()
}
