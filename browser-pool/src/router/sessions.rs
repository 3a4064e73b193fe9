//! Clients and their sessions, from attaching to detaching.

use std::collections::HashSet;

use serde_json::json;

use super::answers::{FollowUp, Requester};
use super::target::Filter;
use super::{AgentId, ClientId, Effect, ROOT, Router, Target, keys};

/// The limit for each agent.
pub(super) const MAX_SESSIONS: usize = 2048;
pub(super) const MAX_BROWSER_SESSIONS: usize = 64;

#[derive(Debug)]
pub(super) struct Client {
    pub agent: AgentId,
    /// The session for commands that name none.
    pub root: String,
    pub browser: Target,
    pub ignores_certificates: bool,
}

#[derive(Debug, Default)]
pub(super) struct Session {
    pub client: ClientId,
    pub agent: AgentId,
    /// None for a browser session.
    pub target: Option<Target>,
    /// The session that Chromium attached it to, and the one on which the client heard of it.
    pub parent: String,
    pub announcer: String,
    pub is_waiting: bool,
    pub discover: Option<Filter>,
    /// Set only for a browser session, where the router emulates auto-attach. Chromium handles it
    /// for other sessions.
    pub auto_attach: Option<AutoAttach>,
    pub wants_download_events: bool,
    /// The downloads that this session's Page domain has announced.
    pub downloads: HashSet<String>,
}

#[derive(Debug)]
pub(super) struct AutoAttach {
    pub filter: Filter,
    pub waits: bool,
    pub targets: HashSet<String>,
}

impl Session {
    pub fn wants(&self, target: &Target) -> bool {
        self.auto_attach.as_ref().is_some_and(|auto| {
            target.is_top_level()
                && auto.filter.passes(&target.kind)
                && !auto.targets.contains(&target.id)
        })
    }

    pub fn is_on(&self, target: &str) -> bool {
        self.target.as_ref().is_some_and(|own| own.id == target)
    }
}

impl Router {
    /// Adds a client. `client` is a new browser session, whose target is `browser`. A client that
    /// connects to a single page also has a session on that `page`.
    pub fn connect(
        &mut self,
        agent: AgentId,
        client: &str,
        browser: Target,
        page: Option<(String, Target)>,
    ) {
        let session = || Session { client: client.to_owned(), agent, ..Session::default() };
        let root = page.as_ref().map_or(client, |(session, _)| session).to_owned();
        self.clients.insert(
            client.to_owned(),
            Client { agent, root, browser, ignores_certificates: false },
        );
        self.sessions.insert(client.to_owned(), session());
        if let Some((id, page)) = page {
            self.sessions
                .insert(id, Session { target: Some(page), parent: client.to_owned(), ..session() });
        }
        if !self.agents.contains_key(&agent) {
            self.hang_up(client, "the sandbox has stopped");
        }
    }

    /// Removes a client. The agent's pages stay, unless their context was created with
    /// `disposeOnDetach` by this client.
    pub fn disconnect(&mut self, client: &str) {
        if !self.clients.contains_key(client) {
            return;
        }
        for id in keys(&self.sessions, |session| session.client == client && session.parent == ROOT)
        {
            let is_waiting = self.sessions[&id].is_waiting;
            self.forget(&id);
            match is_waiting {
                true => self.release(ROOT, &id),
                false => self.tell(ROOT, "Target.detachFromTarget", json!({"sessionId": id})),
            }
        }
        self.clients.remove(client);
        self.undo_contexts_of(client);
    }

    pub(super) fn hang_up(&mut self, client: &str, why: &'static str) {
        self.disconnect(client);
        self.effects.push(Effect::HangUp(client.to_owned(), why));
    }

    /// Lets a target start, and then detaches. Detaching alone would leave it waiting for ever.
    pub(super) fn release(&mut self, parent: &str, session: &str) {
        let follow_up = FollowUp::Detach { parent: parent.to_owned() };
        self.send(
            session,
            "Runtime.runIfWaitingForDebugger",
            json!({}),
            Requester::Nobody,
            follow_up,
        );
    }

    /// Forgets a session that has ended, and its children, for which Chromium sends no events.
    pub(super) fn forget(&mut self, id: &str) {
        for child in keys(&self.sessions, |session| session.parent == id) {
            self.forget(&child);
        }
        self.sessions.remove(id);
        self.blanked.remove(id);
        self.abandon_commands_on(id);
    }

    pub(super) fn has_room_for_session(&self, agent: AgentId, is_browser: bool) -> bool {
        let own = || self.sessions.values().filter(|session| session.agent == agent);
        own().count() < MAX_SESSIONS
            && (!is_browser
                || own().filter(|it| it.target.is_none()).count() < MAX_BROWSER_SESSIONS)
    }

    pub(super) fn add_session(&mut self, id: &str, session: Session) {
        let ignores = self.clients[&session.client].ignores_certificates;
        if ignores && session.target.as_ref().is_some_and(Target::is_page) {
            self.tell(id, "Security.setIgnoreCertificateErrors", json!({"ignore": true}));
        }
        self.sessions.insert(id.to_owned(), session);
    }

    /// Attaches to `target` each of its owner's browser sessions whose auto-attach filter matches.
    pub(super) fn offer(&mut self, target: &Target) {
        let owner = self.owner(target);
        for id in
            keys(&self.sessions, |session| Some(session.agent) == owner && session.wants(target))
        {
            self.note_attached(&id, target);
            self.tell(
                &id,
                "Target.attachToTarget",
                json!({"targetId": target.id, "flatten": true}),
            );
        }
    }

    pub(super) fn note_attached(&mut self, session: &str, target: &Target) {
        if let Some(auto) = self.sessions.get_mut(session).and_then(|it| it.auto_attach.as_mut()) {
            auto.targets.insert(target.id.clone());
        }
    }
}
