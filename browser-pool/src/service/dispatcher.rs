//! Holds the router, and carries out its effects.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use parking_lot::Mutex;
use sandboxd_jail::browser;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::sandbox::Sandbox;
use super::socket::Outbox;
use super::{downloads, interception};
use crate::Settings;
use crate::router::{AgentId, ClientId, Effect, Params, ROOT, Raw, Router};
use crate::settings::mib;

/// A browser that takes this long to answer any of our calls is considered hung.
const CALL_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Dispatcher {
    pub settings: Settings,
    pub sandboxes: Mutex<HashMap<AgentId, Arc<Sandbox>>>,
    /// The router can hide only one new page at a time.
    pub hiding: tokio::sync::Mutex<()>,
    /// The frames that have recently requested a file, each with its context.
    pub file_frames: tokio::sync::Mutex<VecDeque<(String, Option<String>)>>,
    pub abandoned: CancellationToken,
    /// The browser session on which the service attaches to pages.
    service_session: OnceLock<String>,
    state: Mutex<State>,
    commands: UnboundedSender<String>,
    downloads: UnboundedSender<downloads::Event>,
}

struct State {
    router: Router,
    calls: HashMap<i64, oneshot::Sender<Result<Raw, String>>>,
    outboxes: HashMap<ClientId, Outbox>,
}

impl Dispatcher {
    pub fn new(
        settings: Settings,
        commands: UnboundedSender<String>,
        downloads: UnboundedSender<downloads::Event>,
    ) -> Arc<Self> {
        let router = Router::new(settings, browser::FILES);
        Arc::new(Self {
            settings,
            sandboxes: Mutex::default(),
            hiding: tokio::sync::Mutex::default(),
            file_frames: tokio::sync::Mutex::default(),
            abandoned: CancellationToken::new(),
            service_session: OnceLock::new(),
            state: Mutex::new(State { router, calls: HashMap::new(), outboxes: HashMap::new() }),
            commands,
            downloads,
        })
    }

    /// Sets up the service's own CDP sessions. No client may connect before this returns.
    pub async fn initialize(self: &Arc<Self>) -> Result<()> {
        self.call(ROOT, "Fetch.enable", self.intercepted()).await?;
        let service_session = self.browser_session().await?;
        self.service_session.get_or_init(|| service_session);
        Ok(())
    }

    /// Call it when a sandbox has been added.
    pub fn update_interception(self: &Arc<Self>) {
        let patterns = self.intercepted();
        self.route(|router| router.tell(ROOT, "Fetch.enable", patterns));
    }

    fn intercepted(&self) -> Value {
        let sandboxes = self.sandboxes.lock();
        let previews =
            sandboxes.values().map(|sandbox| format!("https://*{}*", sandbox.preview_suffix));
        let patterns = previews.chain(["file:*".into()]).map(|it| json!({"urlPattern": it}));
        json!({"patterns": Vec::from_iter(patterns)})
    }

    pub fn abandon(self: &Arc<Self>, why: &'static str) {
        self.abandoned.cancel();
        let agents: Vec<_> = self.sandboxes.lock().keys().copied().collect();
        self.route(|router| agents.iter().for_each(|&agent| router.remove_agent(agent, why)));
    }

    pub fn route<T>(self: &Arc<Self>, work: impl FnOnce(&mut Router) -> T) -> T {
        self.change(|state| work(&mut state.router))
    }

    /// `connect` must tell the router of the client.
    pub fn add_client(
        self: &Arc<Self>,
        client: &str,
        outbox: Outbox,
        connect: impl FnOnce(&mut Router),
    ) {
        self.change(|state| {
            state.outboxes.insert(client.to_owned(), outbox);
            connect(&mut state.router);
        });
    }

    pub fn remove_client(self: &Arc<Self>, client: &str) {
        self.change(|state| {
            state.outboxes.remove(client);
            state.router.disconnect(client);
        });
        self.detach(ROOT, client);
    }

    pub fn answer_client(self: &Arc<Self>, client: &str, answer: String) {
        self.change(|state| self.deliver(state, client, answer));
    }

    /// `start` must return the id of a call to the router.
    pub async fn call_with(
        self: &Arc<Self>,
        start: impl FnOnce(&mut Router) -> i64,
    ) -> Result<Params> {
        let (sender, answer) = oneshot::channel();
        self.change(|state| state.calls.insert(start(&mut state.router), sender));
        let answer = tokio::time::timeout(CALL_TIMEOUT, answer).await;
        let answer =
            answer.map_err(|_| anyhow!("the browser did not answer in {CALL_TIMEOUT:?}"))??;
        Ok(serde_json::from_str(answer.map_err(|why| anyhow!(why))?.get())?)
    }

    pub async fn call(
        self: &Arc<Self>,
        session: &str,
        method: &str,
        params: impl Serialize,
    ) -> Result<Params> {
        self.call_with(|router| router.call(session, method, params))
            .await
            .with_context(|| method.to_owned())
    }

    /// Makes a call, and returns one field of its answer.
    pub async fn get<T: DeserializeOwned>(
        self: &Arc<Self>,
        session: &str,
        method: &str,
        params: impl Serialize,
        field: &str,
    ) -> Result<T> {
        Ok(self.call(session, method, params).await?.need(field)?)
    }

    pub async fn browser_session(self: &Arc<Self>) -> Result<String> {
        self.get(ROOT, "Target.attachToBrowserTarget", json!({}), "sessionId").await
    }

    pub async fn attach_to(self: &Arc<Self>, parent: &str, target: &str) -> Result<String> {
        self.get(
            parent,
            "Target.attachToTarget",
            json!({"targetId": target, "flatten": true}),
            "sessionId",
        )
        .await
    }

    pub fn service_session(&self) -> &str {
        self.service_session.get().expect("it was initialized")
    }

    pub fn detach(self: &Arc<Self>, parent: &str, session: &str) {
        self.route(|router| {
            router.tell(parent, "Target.detachFromTarget", json!({"sessionId": session}))
        });
    }

    pub fn sandbox_of(self: &Arc<Self>, context: &str) -> Option<Arc<Sandbox>> {
        let agent = self.route(|router| router.agent_of_context(context))?;
        self.sandboxes.lock().get(&agent).cloned()
    }

    /// Runs `work` under the lock, and then carries out the router's effects. Failed sends are
    /// ignored, because the receiving task may have ended.
    fn change<T>(self: &Arc<Self>, work: impl FnOnce(&mut State) -> T) -> T {
        let state = &mut *self.state.lock();
        let result = work(state);
        while let effects = state.router.take_effects()
            && !effects.is_empty()
        {
            for effect in effects {
                match effect {
                    Effect::ToBrowser(command) => drop(self.commands.send(command)),
                    Effect::ToClient(client, text) => self.deliver(state, &client, text),
                    Effect::HangUp(client, why) => {
                        state.outboxes.remove(&client).into_iter().for_each(|it| it.close(why))
                    }
                    Effect::Answer(id, answer) => {
                        drop(state.calls.remove(&id).map(|it| it.send(answer)))
                    }
                    Effect::ContextGone(id) => {
                        drop(self.downloads.send(downloads::Event::ContextGone(id)))
                    }
                    Effect::PausedRequest(event) => {
                        drop(tokio::spawn(interception::answer(self.clone(), event)))
                    }
                    Effect::DownloadBegins(event) => {
                        drop(self.downloads.send(downloads::Event::Begins(event)))
                    }
                    Effect::DownloadProgress(event) => {
                        drop(self.downloads.send(downloads::Event::Progress(event)))
                    }
                }
            }
        }
        result
    }

    /// Queues a message for a client. This never waits, so a client that doesn't read delays
    /// nobody. When an agent's clients have too much unread data, the one with the most is
    /// disconnected.
    fn deliver(&self, state: &mut State, client: &str, text: String) {
        let Some(outbox) = state.outboxes.get(client) else {
            return;
        };
        outbox.push(text);
        let agent = outbox.agent;
        let siblings = || state.outboxes.iter().filter(|(_, other)| other.agent == agent);
        if siblings().map(|(_, it)| it.bytes()).sum::<usize>() > mib(self.settings.max_queued_mib)
            && let Some(slowest) =
                siblings().max_by_key(|(_, it)| it.bytes()).map(|(id, _)| id.clone())
        {
            state.outboxes.remove(&slowest).into_iter().for_each(Outbox::overflow);
            state.router.disconnect(&slowest);
        }
    }
}
