//! The guest's end, which is the template's start command. To the service, it looks like the daemon.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use guest_protocol::{GATEWAY_IP, GUEST_IP};
use parking_lot::Mutex;
use sandboxd_jail::browser::start_in_vm;
use sandboxd_net::channel::{self, Channel};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe;
use tokio::net::{TcpListener, TcpStream};

use super::protocol::{PORT, Purpose, Refusal, WantedSocket, receive, send, set_reset_on_close};
use super::reseed::Stopped;
use super::template::READY_FILE;
use crate::Settings;
use crate::install::ROOT_IN_VM;
use crate::settings::mib;
use crate::wire::{self, Opening, Reply, Request, Responder, Start};

const MAX_LINE_BYTES: u64 = 4096;

struct Relay {
    service: Channel,
    sessions: Mutex<HashMap<u64, Arc<Session>>>,
}

struct Session {
    service: Channel,
    /// Who waits for each socket that the host has been asked for.
    waiting: Mutex<HashMap<u64, Responder>>,
}

/// Runs `service` in a jail, and serves the host until that ends.
pub async fn serve(settings: Settings, mut service: Command) -> Result<()> {
    let (log, its_errors) = io::pipe()?;
    service.stderr(its_errors);
    let mut log = BufReader::new(pipe::Receiver::from_owned_fd(log.into())?);
    let service = start_in_vm(service, ROOT_IN_VM.into(), mib(settings.memory_mib) as u64).await?;
    if let Err(error) = (Start { settings, warms_up: true }).send(&service).await {
        let mut wrote = String::new();
        log.read_to_string(&mut wrote).await?;
        return Err(error.context(wrote.replace('\n', " ")));
    }
    let stopped = Stopped::stop_all().context("stopping Chromium")?;
    let listener = TcpListener::bind((GUEST_IP, PORT)).await?;
    std::fs::write(READY_FILE, "")?;

    // The template is saved while this waits, and each clone goes on from here.
    let mut control = accept(&listener).await;
    let purpose = receive(&mut control).await?;
    anyhow::ensure!(matches!(purpose, Purpose::Control), "{purpose:?} came first");
    let reply: Reply =
        stopped.reseed_and_continue().map_err(|error| format!("reseeding Chromium: {error:#}"));
    send(&mut control, &reply).await?;
    reply.map_err(anyhow::Error::msg)?;

    let relay = Arc::new(Relay { service, sessions: Mutex::default() });
    let connections = async {
        loop {
            tokio::spawn(relay.clone().serve(accept(&listener).await));
        }
    };
    let pass_log = async {
        let mut line = Vec::new();
        while (&mut log).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await? > 0 {
            send(&mut control, &String::from_utf8_lossy(&std::mem::take(&mut line))).await?;
        }
        Ok(())
    };
    tokio::select! {
        failed = connections => failed,
        ended = pass_log => ended,
    }
}

async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((stream, peer)) if peer.ip() == GATEWAY_IP && stream.set_nodelay(true).is_ok() => {
                return stream;
            }
            Ok(_) => {}
            // Out of descriptors, for now.
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

impl Relay {
    /// The host learns of a failure when its connection closes.
    async fn serve(self: Arc<Self>, mut stream: TcpStream) -> Result<()> {
        let find = |number| self.sessions.lock().get(&number).cloned().context("it has ended");
        match receive(&mut stream).await? {
            Purpose::Control => Ok(()),
            Purpose::Session { session, opening } => {
                let ended = self.run_session(session, &opening, &mut stream).await;
                self.sessions.lock().remove(&session).inspect(|it| it.service.shut_down());
                ended
            }
            Purpose::Request { session, request } => {
                // The service writes to a client only after it has read, and so after the reply.
                let client = matches!(request, Request::Serve(_)).then(|| stream.as_fd());
                let (reply, _) = wire::ask(&find(session)?.service, &request, client).await?;
                Ok(send(&mut stream, &reply).await?)
            }
            Purpose::Socket { session, number } => {
                let responder = find(session)?.waiting.lock().remove(&number);
                set_reset_on_close(&stream, true)?;
                responder.context("nobody waits")?.answer(Ok(Some(stream.into_std()?.into())));
                Ok(())
            }
        }
    }

    async fn run_session(
        &self,
        number: u64,
        opening: &Opening,
        host: &mut TcpStream,
    ) -> Result<()> {
        let (ours, theirs) = channel::pair()?;
        self.service.send(opening, &[theirs.as_fd()]).await?;
        drop(theirs);
        let session = Arc::new(Session { service: Channel::new(ours)?, waiting: Mutex::default() });
        session.service.receive::<()>().await?;
        self.sessions.lock().insert(number, session.clone());
        send(host, &()).await?;

        let (mut refusals, mut wanted) = host.split();
        let ask = async {
            for number in 0.. {
                let (dial, responder, _) = wire::next(&session.service).await?;
                session.waiting.lock().insert(number, responder);
                send(&mut wanted, &WantedSocket { number, dial }).await?;
            }
            Ok(())
        };
        let refuse = async {
            loop {
                let Refusal { number, why } = receive(&mut refusals).await?;
                if let Some(responder) = session.waiting.lock().remove(&number) {
                    responder.answer(Err(anyhow!(why)));
                }
            }
        };
        tokio::select! {
            ended = ask => ended,
            ended = refuse => ended,
        }
    }
}
