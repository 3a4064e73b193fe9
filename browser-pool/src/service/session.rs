//! One sandbox's session in the browser. This is not a CDP session: it spans all of the sandbox's
//! clients and contexts.
//!
//! ```text
//!  first request: restore --> serving --- no client for the idle time: save ---> gone
//!                                '------- the daemon closes the channel -------'
//! ```

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use sandboxd_net::channel::Channel;
use tokio::sync::{Mutex, Semaphore};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::proxy::Proxies;
use super::sandbox::Sandbox;
use super::tool::Tool;
use super::uploads::Uploads;
use super::{Dispatcher, endpoint, reclaim, state};
use crate::router::{AgentId, CdpError, Command, Params, Proxy};
use crate::wire::{self, Caller, Opening, Request};

const MAX_CLIENTS: usize = 32;
/// These come on top, so that whoever may only watch can't keep an agent out.
const MAX_VIEWERS: usize = 8;
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub struct SandboxSession {
    pub dispatcher: Arc<Dispatcher>,
    pub agent: AgentId,
    pub sandbox: Arc<Sandbox>,
    pub proxies: Proxies,
    /// The bytes of messages that its clients have not finished sending.
    pub unfinished: AtomicUsize,
    pub tool: Arc<Mutex<Tool>>,
    uploads: Uploads,
    is_alone: bool,
}

pub async fn run(
    dispatcher: Arc<Dispatcher>,
    agent: AgentId,
    Opening { identity, domain, is_alone }: Opening,
    channel: OwnedFd,
) -> Result<()> {
    let sandbox = Arc::new(Sandbox::new(identity, &domain, Channel::new(channel)?));
    let proxies = Proxies::new(sandbox.clone());
    sandbox.channel.send(&(), &[]).await?;
    dispatcher.sandboxes.lock().insert(agent, sandbox.clone());
    dispatcher.update_interception();
    sandbox.spawn_scoped(reclaim::keep_reclaiming(dispatcher.clone(), agent));
    let session = Arc::new(SandboxSession {
        dispatcher: dispatcher.clone(),
        agent,
        sandbox: sandbox.clone(),
        proxies,
        unfinished: 0.into(),
        tool: Arc::default(),
        uploads: Uploads::default(),
        is_alone,
    });
    tokio::select! {
        biased;
        () = dispatcher.abandoned.cancelled() => {}
        () = sandbox.channel.closed() => {}
        () = session.clone().serve_requests() => {}
    }
    sandbox.leave();
    dispatcher.route(|router| {
        router.remove_agent(agent, "the sandbox has stopped, or moved to another browser")
    });
    dispatcher.sandboxes.lock().remove(&agent);
    Ok(())
}

impl SandboxSession {
    async fn serve_requests(self: Arc<Self>) {
        let (permits, mut connections) = (Arc::new(Semaphore::new(MAX_CLIENTS)), JoinSet::new());
        let viewers = Arc::new(Semaphore::new(MAX_VIEWERS));
        let (mut is_open, mut used_at) = (false, Instant::now());
        loop {
            let asked = tokio::select! {
                asked = wire::next(&self.sandbox.channel) => asked,
                () = sleep(CHECK_INTERVAL) => {
                    if permits.available_permits() + viewers.available_permits() < MAX_CLIENTS + MAX_VIEWERS {
                        used_at = Instant::now();
                    } else if used_at.elapsed() >= self.dispatcher.settings.idle() {
                        match if is_open { state::save(&self).await } else { Ok(()) } {
                            Ok(()) => return,
                            Err(error) => tracing::warn!(
                                id = self.sandbox.id(),
                                "keeping its idle browser session: {error:#}"
                            ),
                        }
                        used_at = Instant::now();
                    }
                    continue;
                }
            };
            let Ok((request, responder, socket)) = asked else {
                return;
            };
            while connections.try_join_next().is_some() {}
            if !matches!(request, Request::Save) {
                if !is_open {
                    self.dispatcher.route(|router| router.add_agent(self.agent, self.is_alone));
                    if let Err(error) = state::restore(&self).await {
                        self.dispatcher.route(|router| router.remove_agent(self.agent, ""));
                        responder.answer(Err(error));
                        continue;
                    }
                }
                (is_open, used_at) = (true, Instant::now());
            }
            let done = match request {
                Request::Save if is_open => state::save(&self).await,
                Request::Save | Request::Open => Ok(()),
                Request::Serve(caller) => {
                    let (permits, most, kind) = match caller {
                        Caller::Viewer(_) => (&viewers, MAX_VIEWERS, "viewers of"),
                        _ => (&permits, MAX_CLIENTS, "connections to"),
                    };
                    let full = |_| {
                        anyhow!("this sandbox has {most} {kind} its browser, which is the limit")
                    };
                    permits.clone().try_acquire_owned().map_err(full).and_then(|permit| {
                        let socket =
                            socket.context("the client's socket is missing from the request")?;
                        connections.spawn(endpoint::serve(self.clone(), caller, socket, permit));
                        Ok(())
                    })
                }
            };
            responder.answer(done.map(|()| None));
        }
    }

    /// Translates the file paths and the proxy in a command from the sandbox's view to the
    /// browser's.
    pub async fn localize(&self, command: &mut Command) -> Result<Proxy, CdpError> {
        let params = &mut command.params;
        match command.method.as_str() {
            "DOM.setFileInputFiles" => self.stage(params).await?,
            "Input.dispatchDragEvent" => {
                let mut data: Params = params.need("data")?;
                self.stage(&mut data).await?;
                params.set("data", data);
            }
            "Target.createBrowserContext" => {
                if params
                    .get::<String>("proxyBypassList")?
                    .is_some_and(|list| !["", "<-loopback>"].contains(&list.as_str()))
                {
                    return Err(CdpError::invalid(
                        "A shared browser does not offer a proxy's bypass list",
                    ));
                }
                let asked =
                    params.get::<String>("proxyServer")?.filter(|server| !server.is_empty());
                return self
                    .proxies
                    .get(asked)
                    .map_err(|error| CdpError::invalid(format!("{error:#}")));
            }
            _ => {}
        }
        Ok(Proxy::default())
    }

    async fn stage(&self, params: &mut Params) -> Result<(), CdpError> {
        if let Some(paths) = params.get::<Vec<String>>("files")? {
            let staged = self
                .uploads
                .stage(&self.sandbox, &paths, self.dispatcher.settings.max_transfer_mib)
                .await;
            params.set("files", staged.map_err(|error| CdpError::refused(format!("{error:#}")))?);
        }
        Ok(())
    }
}
