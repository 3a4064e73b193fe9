//! Browser contexts: who owns each, which proxy its traffic uses, and where its downloads go.

use std::collections::VecDeque;

use serde::Serialize;
use serde_json::json;

use super::answers::{FollowUp, Requester};
use super::message::{Params, raw};
use super::{AgentId, ClientId, Origin, ROOT, Router, Target, keys};

/// The limit for each agent.
pub const MAX_CONTEXTS: usize = 32;

/// The proxy that all of a context's network traffic goes through.
#[derive(Clone, Debug, Default)]
pub struct Proxy {
    /// One of the agent's listeners.
    pub server: String,
    /// The client's own proxy, if that is where the listener leads.
    pub asked: Option<String>,
}

/// Where in its sandbox a client wants downloads.
#[derive(Clone, Debug)]
pub struct Saving {
    pub folder: String,
    pub is_named_by_guid: bool,
}

#[derive(Debug)]
pub(super) struct Context {
    pub agent: AgentId,
    pub proxy: Proxy,
    pub disposed_with: Option<ClientId>,
    pub is_disposed: bool,
    /// The client that last set the download behaviour, and what it asked for.
    pub downloads: Option<(ClientId, Option<Saving>)>,
    /// The origins of the pages that the context has shown, latest first.
    pub origins: VecDeque<Origin>,
}

/// The parts of a context that are saved with a sandbox's browser state.
#[derive(Debug)]
pub struct ContextView {
    pub id: String,
    pub proxy: Option<String>,
    pub origins: Vec<Origin>,
    pub pages: Vec<Target>,
}

impl Router {
    /// Creates a context for an agent, whose first one becomes its default. The answer is that of
    /// `Target.createBrowserContext`.
    pub fn call_new_context(&mut self, agent: AgentId, proxy: Proxy) -> i64 {
        self.new_context(agent, proxy, None, Requester::Service)
    }

    pub(super) fn new_context(
        &mut self,
        agent: AgentId,
        proxy: Proxy,
        disposed_with: Option<ClientId>,
        requester: Requester,
    ) -> i64 {
        // Chromium would otherwise reach `localhost` directly.
        let params = json!({"proxyServer": proxy.server, "proxyBypassList": "<-loopback>"});
        let context = Context {
            agent,
            proxy,
            disposed_with,
            is_disposed: false,
            downloads: None,
            origins: VecDeque::new(),
        };
        self.send(
            ROOT,
            "Target.createBrowserContext",
            params,
            requester,
            FollowUp::AddContext(context.into()),
        )
    }

    pub(super) fn add_context(&mut self, id: String, context: Context) {
        let has_client =
            context.disposed_with.as_ref().is_none_or(|client| self.clients.contains_key(client));
        match self.agents.get_mut(&context.agent).filter(|_| has_client) {
            Some(agent) => {
                if agent.default_context.is_empty() {
                    agent.default_context = id.clone();
                }
                self.contexts.insert(id.clone(), context);
                self.allow_downloads(&id, true, Requester::Nobody);
            }
            None => self.dispose(&id, Requester::Nobody),
        }
    }

    /// Disposes of a context. It keeps its owner until Chromium answers, so that clients get the
    /// events for its closing targets.
    pub(super) fn dispose(&mut self, id: &str, requester: Requester) {
        if let Some(context) = self.contexts.get_mut(id) {
            context.is_disposed = true;
        }
        let (params, follow_up) =
            (json!({"browserContextId": id}), FollowUp::RemoveContext(id.to_owned()));
        self.send(ROOT, "Target.disposeBrowserContext", params, requester, follow_up);
    }

    pub(super) fn allow_downloads(&mut self, id: &str, is_allowed: bool, requester: Requester) {
        let params = json!({
            "behavior": if is_allowed { "allowAndName" } else { "deny" },
            "browserContextId": id,
            "downloadPath": format!("{}/{id}", self.downloads),
            "eventsEnabled": true,
        });
        self.send(ROOT, "Browser.setDownloadBehavior", params, requester, FollowUp::Relay);
    }

    pub(super) fn undo_contexts_of(&mut self, client: &str) {
        for id in keys(&self.contexts, |context| !context.is_disposed) {
            let context = self.contexts.get_mut(&id).expect("it was just listed");
            if context.disposed_with.as_deref() == Some(client) {
                self.dispose(&id, Requester::Nobody);
            } else if context.downloads.take_if(|(setter, _)| setter == client).is_some() {
                self.allow_downloads(&id, true, Requester::Nobody);
            }
        }
    }

    pub fn agent_of_context(&self, id: &str) -> Option<AgentId> {
        self.contexts.get(id).map(|context| context.agent)
    }

    /// Whether its client has asked for no proxy.
    pub fn is_direct(&self, context: &str) -> bool {
        self.contexts.get(context).is_some_and(|context| context.proxy.asked.is_none())
    }

    pub fn context_ids(&self) -> impl Iterator<Item = &String> {
        self.contexts.keys()
    }

    pub fn saving(&self, context: &str) -> Option<Saving> {
        self.contexts.get(context)?.downloads.as_ref()?.1.clone()
    }

    /// Sends a download event to the context's owner. When the download has ended, the page
    /// sessions that announced its start are told too.
    pub fn announce_download(&mut self, context: &str, method: &str, params: impl Serialize) {
        let (owner, params) = (self.agent_of_context(context), raw(params));
        for id in keys(&self.sessions, |session| {
            Some(session.agent) == owner && session.wants_download_events
        }) {
            self.emit(&id, method, &params);
        }
        let read = |name| super::parse::<Params>(&params)?.get::<String>(name).ok()?;
        if let (Some(guid), Some("completed" | "canceled")) =
            (read("guid"), read("state").as_deref())
        {
            for id in keys(&self.sessions, |session| Some(session.agent) == owner) {
                if self.sessions.get_mut(&id).is_some_and(|session| session.downloads.remove(&guid))
                {
                    self.emit(&id, "Page.downloadProgress", &params);
                }
            }
        }
    }

    /// The contexts that outlive the agent's clients, the default one first.
    pub fn lasting_contexts(&self, agent: AgentId) -> Vec<ContextView> {
        let mut ids = keys(&self.contexts, |it| {
            it.agent == agent && it.disposed_with.is_none() && !it.is_disposed
        });
        ids.sort_by_key(|id| {
            self.agents.get(&agent).is_none_or(|agent| agent.default_context != *id)
        });
        let view = |id: String| ContextView {
            proxy: self.contexts[&id].proxy.asked.clone(),
            origins: self.contexts[&id].origins.iter().cloned().collect(),
            pages: self.pages().filter(|page| page.context == id).cloned().collect(),
            id,
        };
        ids.into_iter().map(view).collect()
    }
}
