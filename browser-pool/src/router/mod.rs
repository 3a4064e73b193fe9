//! Decides who may see and do what in one browser. It does no I/O: messages go in, and [`Effect`]s
//! come out.
//!
//! An *agent* is one sandbox's share of the browser. It owns contexts and their targets, and its
//! first context acts as the default one. Each of its *clients*, a CDP connection, has its own
//! browser session, so Chromium undoes a client's settings when it disconnects. Only the root
//! session discovers targets and attaches to new ones. The router tells the owner's clients about
//! each new target, and gives one of them the session that a new page waits on.
//!
//! Chromium's ids are random, and reach clients unchanged. An id that belongs to another agent gets
//! the same answer as one that doesn't exist.

mod allowlist;
mod answers;
mod clipboard;
mod commands;
mod contexts;
mod events;
mod json_limits;
mod message;
mod origins;
mod sessions;
mod target;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::Serialize;
use serde_json::json;
use serde_json::value::RawValue;

pub use self::allowlist::{check_page_url, check_web_url, is_for_viewers};
use self::answers::{FollowUp, Hiding, Pending, Requester};
use self::contexts::Context;
pub use self::contexts::{ContextView, MAX_CONTEXTS, Proxy, Saving};
pub use self::json_limits::check_json_limits;
use self::message::Outgoing;
pub use self::message::{CdpError, Command, Params, Raw, parse, raw};
pub use self::origins::{MAX_ORIGINS, Origin};
use self::sessions::{Client, Session};
pub use self::target::Target;
use crate::Settings;
use crate::settings::{MAX_PIPE_MESSAGE_MIB, mib};

pub type AgentId = u64;
/// A client is identified by the id of its CDP browser session.
pub type ClientId = String;
/// The session of the pipe itself.
pub const ROOT: &str = "";

#[derive(Debug)]
pub enum Effect {
    ToBrowser(String),
    ToClient(ClientId, String),
    HangUp(ClientId, &'static str),
    /// The answer to one of the service's own calls.
    Answer(i64, Result<Raw, String>),
    /// The parameters of the root session's events that the service acts on.
    PausedRequest(Raw),
    DownloadBegins(Raw),
    DownloadProgress(Raw),
    ContextGone(String),
}

#[derive(Debug, Default)]
struct Agent {
    is_alone: bool,
    default_context: String,
    /// The target in each window, by window id.
    windows: HashMap<i64, String>,
    /// The number of the agent's unanswered commands. `bytes` is their total size.
    commands: usize,
    bytes: usize,
    /// How many commands it has sent in all.
    sent: u64,
}

#[derive(Debug)]
pub struct Router {
    settings: Settings,
    /// Each context downloads into a folder in this one, named by its id.
    downloads: String,
    agents: HashMap<AgentId, Agent>,
    clients: HashMap<ClientId, Client>,
    sessions: BTreeMap<String, Session>,
    contexts: BTreeMap<String, Context>,
    /// Oldest first.
    targets: Vec<Target>,
    /// The service's own pages, which no client is told about. `blanked` holds their sessions.
    hidden: HashSet<String>,
    blanked: HashSet<String>,
    hiding: Option<Hiding>,
    pending: HashMap<i64, Pending>,
    last_id: i64,
    effects: Vec<Effect>,
}

impl Router {
    pub fn new(settings: Settings, downloads: &str) -> Self {
        let mut router = Self {
            settings,
            downloads: downloads.to_owned(),
            agents: HashMap::new(),
            clients: HashMap::new(),
            sessions: BTreeMap::new(),
            contexts: BTreeMap::new(),
            targets: Vec::new(),
            hidden: HashSet::new(),
            blanked: HashSet::new(),
            hiding: None,
            pending: HashMap::new(),
            last_id: 0,
            effects: Vec::new(),
        };
        router.tell(ROOT, "Target.setDiscoverTargets", json!({"discover": true, "filter": [{}]}));
        let waiting = json!({"autoAttach": true, "waitForDebuggerOnStart": true, "flatten": true});
        router.tell(ROOT, "Target.setAutoAttach", waiting);
        router
    }

    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    /// An agent is alone if the browser will never have another.
    pub fn add_agent(&mut self, agent: AgentId, is_alone: bool) {
        self.agents.insert(agent, Agent { is_alone, ..Agent::default() });
    }

    /// Disconnects the agent's clients, and disposes of its contexts.
    pub fn remove_agent(&mut self, agent: AgentId, why: &'static str) {
        for client in keys(&self.clients, |client| client.agent == agent) {
            self.hang_up(&client, why);
        }
        for context in keys(&self.contexts, |context| context.agent == agent) {
            self.dispose(&context, Requester::Nobody);
        }
        self.agents.remove(&agent);
    }

    /// Sends a command for the service itself, without any checks. Its [`Effect::Answer`] has the
    /// returned id.
    pub fn call(&mut self, session: &str, method: &str, params: impl Serialize) -> i64 {
        self.send(session, method, params, Requester::Service, FollowUp::Relay)
    }

    /// Like [`Self::call`], but the answer is discarded.
    pub fn tell(&mut self, session: &str, method: &str, params: impl Serialize) {
        self.send(session, method, params, Requester::Nobody, FollowUp::Relay);
    }

    /// Answers every later request that this service session intercepts with an empty page.
    pub fn blank(&mut self, session: &str) {
        self.blanked.insert(session.to_owned());
    }

    pub fn target(&self, id: &str) -> Option<&Target> {
        self.targets.iter().find(|target| target.id == id)
    }

    /// The pages of all agents.
    pub fn pages(&self) -> impl Iterator<Item = &Target> {
        self.targets.iter().filter(|target| target.is_page() && self.owner(target).is_some())
    }

    /// Returns `None` for a target that no client may know of.
    pub fn owner(&self, target: &Target) -> Option<AgentId> {
        self.agent_of_context(&target.context).filter(|_| !self.hidden.contains(&target.id))
    }

    /// How many commands the agent has sent, unless one of them is still unanswered.
    pub fn answered_commands(&self, agent: AgentId) -> Option<u64> {
        self.agents.get(&agent).filter(|agent| agent.commands == 0).map(|agent| agent.sent)
    }

    pub fn count_sessions(&self, client: &str) -> usize {
        self.sessions.values().filter(|session| session.client == client).count()
    }

    pub fn owns_target(&self, agent: AgentId, id: &str) -> bool {
        self.target(id).and_then(|target| self.owner(target)) == Some(agent)
    }

    fn tabs(&self, agent: AgentId) -> usize {
        self.pages().filter(|page| self.owner(page) == Some(agent)).count()
    }

    fn send(
        &mut self,
        session: &str,
        method: &str,
        params: impl Serialize,
        requester: Requester,
        follow_up: FollowUp,
    ) -> i64 {
        // Chromium's ids have 31 bits.
        let id = loop {
            self.last_id = self.last_id % i64::from(i32::MAX) + 1;
            if !self.pending.contains_key(&self.last_id) {
                break self.last_id;
            }
        };
        let command = Outgoing {
            id: Some(id),
            method: Some(method),
            params: Some(&raw(params)),
            session: Some(session).filter(|session| *session != ROOT),
            ..Outgoing::default()
        };
        let text = command.text();
        if let Requester::Client(call) = &requester
            && let Some(agent) = self.agents.get_mut(&call.agent)
        {
            (agent.commands, agent.bytes) = (agent.commands + 1, agent.bytes + call.bytes);
            agent.sent += 1;
        }
        self.pending.insert(id, Pending { session: session.to_owned(), requester, follow_up });
        if text.len() > mib(MAX_PIPE_MESSAGE_MIB) {
            self.settle(
                id,
                Err(raw(CdpError::refused(format!(
                    "The command is over {MAX_PIPE_MESSAGE_MIB} MiB"
                )))),
            );
        } else {
            self.effects.push(Effect::ToBrowser(text));
        }
        id
    }

    /// Sends an event to the client that has this session, if one has.
    fn emit(&mut self, session: &str, method: &str, params: &RawValue) {
        let Some(Session { client, .. }) = self.sessions.get(session) else {
            return;
        };
        let event = Outgoing {
            method: Some(method),
            params: Some(params),
            session: Some(session).filter(|session| *session != self.clients[client].root),
            ..Outgoing::default()
        };
        self.effects.push(Effect::ToClient(client.clone(), event.text()));
    }
}

/// The keys of the values that pass `test`, for a loop that changes the router.
fn keys<'a, V: 'a>(
    map: impl IntoIterator<Item = (&'a String, &'a V)>,
    test: impl Fn(&V) -> bool,
) -> Vec<String> {
    map.into_iter().filter(|(_, value)| test(value)).map(|(key, _)| key.clone()).collect()
}
