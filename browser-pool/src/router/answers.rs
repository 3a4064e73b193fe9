//! Commands that Chromium has yet to answer, and what to do when it does.

use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

use super::contexts::Context;
use super::message::{Address, Incoming, Raw, field, parse};
use super::target::Filter;
use super::{AgentId, CdpError, ClientId, Effect, Params, ROOT, Router, Target, raw};

#[derive(Debug)]
pub(super) struct Pending {
    pub session: String,
    pub requester: Requester,
    pub follow_up: FollowUp,
}

#[derive(Debug)]
pub(super) enum Requester {
    Client(Call),
    Service,
    Nobody,
}

#[derive(Debug)]
pub(super) struct Call {
    pub client: ClientId,
    pub agent: AgentId,
    pub address: Address,
    pub bytes: usize,
}

#[derive(Debug)]
pub(super) enum FollowUp {
    Relay,
    Replace(Raw),
    AwaitAttaching,
    KeepOwnTargets(Filter),
    AddWindow(String),
    AddContext(Box<Context>),
    RemoveContext(String),
    Detach { parent: String },
}

/// The state while a hidden page is being created. The page's events arrive before the answer that
/// gives its id, so all messages are held back from the first new target until that answer.
#[derive(Debug)]
pub(super) struct Hiding {
    call: i64,
    held: Vec<String>,
}

impl Router {
    /// Opens a blank page that no client is told about. Only one such call may be pending at a
    /// time.
    pub fn call_hidden_page(&mut self, context: &str) -> i64 {
        self.stop_hiding(None);
        let call = self.call(
            ROOT,
            "Target.createTarget",
            json!({"url": "about:blank", "browserContextId": context}),
        );
        self.hiding = Some(Hiding { call, held: Vec::new() });
        call
    }

    pub fn handle_browser_message(&mut self, text: &str) {
        let Ok(message) = serde_json::from_str::<Incoming>(text) else {
            return tracing::debug!("the browser sent no message of CDP: {text:.200}");
        };
        if let Some(hiding) = &mut self.hiding {
            if message.id == Some(hiding.call) && message.session == ROOT {
                self.stop_hiding(
                    message
                        .result
                        .and_then(|result| parse::<Params>(result)?.need("targetId").ok()),
                );
            } else if !hiding.held.is_empty()
                || (message.method, message.session) == (Some("Target.targetCreated"), ROOT)
            {
                return hiding.held.push(text.to_owned());
            }
        }
        match (message.id, message.method, message.params) {
            // A renderer writes its own answers, and could put any id in them.
            (Some(id), ..)
                if self.pending.get(&id).is_some_and(|it| it.session == message.session) =>
            {
                self.settle(
                    id,
                    message.result.ok_or_else(|| {
                        message
                            .error
                            .map_or_else(|| raw(CdpError::refused("No answer")), ToOwned::to_owned)
                    }),
                );
            }
            (None, Some(method), Some(params)) => {
                self.handle_event(message.session, method, params)
            }
            _ => {}
        }
    }

    /// Handles a message from Chromium that was too large to read whole, given its first and last
    /// bytes.
    pub fn handle_oversized(&mut self, start: &str, end: &str) {
        let id =
            start.strip_prefix("{\"id\":").and_then(|rest| rest.split(',').next()?.parse().ok());
        let Some(id) = id else {
            let session = self.sessions.iter().find(|(id, _)| end.contains(*id));
            if let Some(client) = session.map(|(_, session)| session.client.clone()) {
                self.hang_up(&client, "an event was too large (browser.max_message_mib)");
            }
            return;
        };
        if self.pending.get(&id).is_some_and(|it| it.session == ROOT || end.contains(&it.session)) {
            let most = self.settings.max_message_mib;
            self.settle(
                id,
                Err(raw(CdpError::refused(format!(
                    "The answer is over {most} MiB (browser.max_message_mib)"
                )))),
            );
        }
    }

    fn stop_hiding(&mut self, page: Option<String>) {
        let held = self.hiding.take().map(|hiding| hiding.held).unwrap_or_default();
        let created = held.iter().filter_map(|text| {
            let event: Incoming = serde_json::from_str(text).ok()?;
            let params: Params =
                parse(event.params.filter(|_| event.method == Some("Target.targetCreated"))?)?;
            Target::parse(&params.need::<Raw>("targetInfo").ok()?)
        });
        if let Some(page) = page {
            // A page's tab is created just before it.
            let tab =
                created.take_while(|target| target.id != page).last().filter(|it| it.kind == "tab");
            self.hidden.extend(tab.map(|tab| tab.id).into_iter().chain([page]));
        }
        held.iter().for_each(|text| self.handle_browser_message(text));
    }

    /// Sends `result` to the client after a round trip to Chromium. Chromium answers in order, so
    /// the result follows the events of every attach requested so far. Clients expect to know of a
    /// target by then.
    pub(super) fn answer_after_attaching(&mut self, call: Call, result: Raw) {
        self.send(
            ROOT,
            "Browser.getVersion",
            json!({}),
            Requester::Client(call),
            FollowUp::Replace(result),
        );
    }

    pub(super) fn count_pending(&self, agent: AgentId, test: impl Fn(&FollowUp) -> bool) -> usize {
        let is_agents =
            |it: &Requester| matches!(it, Requester::Client(call) if call.agent == agent);
        self.pending.values().filter(|it| is_agents(&it.requester) && test(&it.follow_up)).count()
    }

    /// Forgets the pending commands of a session that has ended. Chromium drops them without an
    /// answer, which clients expect.
    pub(super) fn abandon_commands_on(&mut self, session: &str) {
        let ids: Vec<_> = self
            .pending
            .iter()
            .filter(|(_, it)| it.session == session)
            .map(|(id, _)| *id)
            .collect();
        for id in ids {
            if let Some(Pending { requester: Requester::Service, .. }) = self.take_pending(id) {
                self.effects.push(Effect::Answer(id, Err("the page has closed".into())));
            }
        }
    }

    fn take_pending(&mut self, id: i64) -> Option<Pending> {
        let pending = self.pending.remove(&id)?;
        if let Requester::Client(call) = &pending.requester
            && let Some(agent) = self.agents.get_mut(&call.agent)
        {
            (agent.commands, agent.bytes) = (agent.commands - 1, agent.bytes - call.bytes);
        }
        Some(pending)
    }

    pub(super) fn settle(&mut self, id: i64, outcome: Result<&RawValue, Raw>) {
        let Some(Pending { session, requester, follow_up }) = self.take_pending(id) else {
            return;
        };
        let read =
            || outcome.as_ref().ok().and_then(|result| parse::<Params>(result)).unwrap_or_default();
        let mut replacement = None;
        let requester = match (&follow_up, &outcome, requester) {
            (FollowUp::AwaitAttaching, Ok(result), Requester::Client(call)) => {
                return self.answer_after_attaching(call, (*result).to_owned());
            }
            (.., requester) => requester,
        };
        match (follow_up, &requester) {
            (FollowUp::Replace(result), _) => replacement = Some(result),
            (FollowUp::KeepOwnTargets(filter), Requester::Client(call)) => {
                let mut infos: Vec<Raw> = read().need("targetInfos").unwrap_or_default();
                infos.retain(|info| {
                    Target::parse(info).is_some_and(|it| {
                        self.owner(&it) == Some(call.agent) && filter.passes(&it.kind)
                    })
                });
                replacement = Some(field("targetInfos", infos));
            }
            (FollowUp::AddWindow(target), Requester::Client(call)) => {
                if let (Ok(window), Some(agent)) =
                    (read().need("windowId"), self.agents.get_mut(&call.agent))
                {
                    agent.windows.insert(window, target);
                }
            }
            (FollowUp::AddContext(context), _) => {
                if let Ok(id) = read().need("browserContextId") {
                    self.add_context(id, *context);
                }
            }
            (FollowUp::RemoveContext(id), _) => {
                self.contexts.remove(&id);
                self.effects.push(Effect::ContextGone(id));
            }
            (FollowUp::Detach { parent }, _) => {
                self.tell(&parent, "Target.detachFromTarget", json!({"sessionId": session}))
            }
            (
                FollowUp::Relay
                | FollowUp::AwaitAttaching
                | FollowUp::KeepOwnTargets(_)
                | FollowUp::AddWindow(_),
                _,
            ) => {}
        }
        let outcome = outcome.map(|result| replacement.as_deref().unwrap_or(result));
        match requester {
            Requester::Client(Call { client, address, .. })
                if self.clients.contains_key(&client) =>
            {
                let answer = outcome
                    .map_or_else(|error| address.error(&error), |result| address.result(result));
                self.effects.push(Effect::ToClient(client, answer));
            }
            Requester::Service => {
                #[derive(Deserialize)]
                struct Failure {
                    message: String,
                }
                let why =
                    |error: Raw| parse::<Failure>(&error).map(|it| it.message).unwrap_or_default();
                self.effects.push(Effect::Answer(id, outcome.map(ToOwned::to_owned).map_err(why)));
            }
            Requester::Client(_) | Requester::Nobody => {}
        }
    }
}
