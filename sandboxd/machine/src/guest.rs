//! What requests can do with a sandbox's running guest.

use std::io::Cursor;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use browser_pool::BrowserPool;
use guest_protocol::{Copy, JournalEntry, Sample};
use hyper::{Request, Response};
use sandboxd_common::Error;
use sandboxd_jail::{Meter, inside};
use sandboxd_net::ReplyBody;
use sandboxd_snapshot::MemoryUse;
use sandboxd_store::SandboxRecord;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::sync::{Semaphore, SetOnce};

use crate::browser::Browser;
use crate::control::{Control, GuestBody};
use crate::http::{Http, Unreachable, dial};
use crate::link::{Link, RunState};
use crate::machine::Machine;
use crate::reports::Reports;
use crate::script::{Script, Session};

const AGENT_TIMEOUT: Duration = Duration::from_secs(20);
const INSTALL_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Debug)]
pub struct Guest {
    pub browser: Arc<Browser>,
    pub(crate) link: Link,
    http: Http,
    reports: Reports,
    meter: Meter,
    loss: SetOnce<String>,
}

impl Guest {
    pub fn new(machine: &Machine, browsers: Arc<BrowserPool>, record: &SandboxRecord) -> Self {
        Self {
            browser: Browser::new(browsers, machine.link.clone(), record),
            http: Http::new(machine.link.clone(), &record.spec.network),
            reports: Reports::default(),
            link: machine.link.clone(),
            meter: machine.vm.jailed.meter(),
            loss: SetOnce::new(),
        }
    }

    /// Sends a user's request to a port of the guest.
    pub async fn send(
        &self,
        port: u16,
        request: Request<GuestBody>,
    ) -> Result<Response<ReplyBody>, Unreachable> {
        self.http.send(port, request).await
    }

    /// Opens a TCP connection to a port of the guest, or of its loopback.
    pub async fn connect(
        &self,
        port: u16,
    ) -> Result<impl AsyncRead + AsyncWrite + Send + Unpin + use<>, Unreachable> {
        let (early, stream) = dial(&self.link, port, true).await?;
        let (reader, writer) = tokio::io::split(stream);
        Ok(tokio::io::join(Cursor::new(early).chain(reader), writer))
    }

    /// Unpacks the tar that `archive` gives in `folder`, unless the guest has the file `wanted`.
    /// Both paths must be our own, and not a user's text.
    pub async fn install(
        &self,
        record: &SandboxRecord,
        wanted: &str,
        folder: &str,
        archive: impl Future<Output = Result<PathBuf, Error>>,
    ) -> Result<(), Error> {
        let (session, check) = (Session::of(self.link.clone(), record), format!("[ -s {wanted} ]"));
        let check = session.run(Script::as_root(&check), &|_| {});
        if let Some(Ok(())) = self.link.timeout(AGENT_TIMEOUT, check).await {
            return Ok(());
        }
        let archive = archive.await?;
        let copy = async {
            let tar = tokio::fs::File::open(archive).await?;
            Control::connect(&self.link).await?.copy(&Copy::all_to(folder), tar).await
        };
        let copied = self.link.timeout(INSTALL_TIMEOUT, copy).await;
        let copied = copied.unwrap_or_else(|| Err(anyhow!("it took over {INSTALL_TIMEOUT:?}")));
        // The usual cause is a full disk.
        copied.map_err(|error| Error::Conflict(format!("installing {wanted}: {error:#}")))
    }

    /// Makes the guest trust its team's authority. `is_update` says that its rules have changed since
    /// it started.
    pub async fn trust(
        &self,
        record: &SandboxRecord,
        certificate: &str,
        is_update: bool,
    ) -> Result<(), Error> {
        let install = crate::trust::install(&self.link, record, certificate, is_update);
        let done = self.link.timeout(AGENT_TIMEOUT, install).await;
        let done =
            done.unwrap_or_else(|| Err(anyhow!("the guest did not answer in {AGENT_TIMEOUT:?}")));
        done.map_err(|error| Error::Conflict(format!("{error:#}")))
    }

    /// Resolves when the VM is gone, by a pause or a rollback too.
    pub async fn ended(&self) {
        self.link.ended().await;
    }

    /// Whether the VM is gone, or goes within `grace`. A VM's death may break its connections a
    /// moment before it is noticed.
    pub async fn ends_within(&self, grace: Duration) -> bool {
        let ends = tokio::time::timeout(grace, self.ended()).await.is_ok() || self.loss().is_some();
        if ends {
            self.ended().await;
        }
        ends
    }

    /// Records what became of the sandbox when its VM was lost or rebooted. It must come before
    /// the link is cut, and must hold no text of the guest's, since any client may be told.
    pub fn explain_loss(&self, sentence: String) {
        let _ = self.loss.set(sentence);
    }

    pub fn loss(&self) -> Option<&str> {
        self.loss.get().map(String::as_str)
    }

    /// Runs a script with bash, as a user's command would be, and fails unless it exits with 0.
    pub async fn run(&self, record: &SandboxRecord, script: &str) -> Result<(), Error> {
        Ok(Session::of(self.link.clone(), record).run(Script::bash(script), &|_| {}).await?)
    }

    /// `room` has a permit for each byte of such replies that the team may have in memory.
    pub async fn samples(&self, room: &Arc<Semaphore>) -> Result<Vec<Sample>, Error> {
        self.ask(self.reports.samples(&self.link, room)).await
    }

    pub async fn journal(&self, room: &Arc<Semaphore>) -> Result<Vec<JournalEntry>, Error> {
        self.ask(self.reports.journal(&self.link, room)).await
    }

    async fn ask<T: Default>(
        &self,
        call: impl Future<Output = anyhow::Result<T>>,
    ) -> Result<T, Error> {
        let late = || anyhow!("the guest's agent did not answer in {AGENT_TIMEOUT:?}");
        tokio::select! {
            biased;
            () = self.ended() => Ok(T::default()),
            answer = self.link.timeout(AGENT_TIMEOUT, call) => Ok(answer.ok_or_else(late)??),
        }
    }

    pub fn run_state(&self) -> RunState {
        self.link.run_state()
    }

    pub fn last_wake(&self) -> Option<Duration> {
        *self.link.last_wake.lock()
    }

    /// The CPU time of its VMM, or of its container.
    pub fn cpu_time(&self) -> std::io::Result<Duration> {
        self.meter.cpu_time()
    }

    /// How much of the host's memory it takes.
    pub async fn memory(&self) -> Result<MemoryUse, Error> {
        let meter = self.meter.clone();
        let measure = move || match meter.container_pids() {
            Some(pids) => Ok(MemoryUse::of_all(&pids, meter.held_bytes())),
            None => MemoryUse::of(meter.pid(), inside::TEMPLATE),
        };
        let used = tokio::task::spawn_blocking(measure).await;
        Ok(used?.context("reading the VMM's memory use")?)
    }
}
