//! Routes Chromium's events to the clients that may see them.

use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

use super::message::{Raw, parse};
use super::sessions::Session;
use super::{Effect, ROOT, Router, Target, keys};

/// The union of the fields that this module reads from events.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Event {
    session_id: String,
    target_id: String,
    target_info: Option<Raw>,
    waiting_for_debugger: bool,
    error_code: i32,
    request_id: String,
    guid: String,
    state: String,
}

const SIGKILL: i32 = 9;

impl Router {
    pub(super) fn handle_event(&mut self, session: &str, method: &str, params: &RawValue) {
        let event = || parse::<Event>(params).unwrap_or_default();
        let is_pages = self.sessions.get(session).is_some_and(|it| it.target.is_some());
        match method {
            "Target.attachedToTarget" => self.attached(session, event(), params),
            "Target.detachedFromTarget" => self.detached(session, &event().session_id, params),
            _ if session == ROOT => self.handle_root_event(method, event(), params),
            "Fetch.requestPaused" if self.blanked.contains(session) => {
                let headers = [json!({"name": "content-type", "value": "text/html"})];
                let page = json!({
                    "requestId": event().request_id,
                    "responseCode": 200,
                    "responseHeaders": headers,
                    "body": "",
                });
                self.tell(session, "Fetch.fulfillRequest", page);
            }
            _ if !is_pages => {}
            // A download is complete only once the file is in the sandbox, and is announced then.
            "Page.downloadProgress" if event().state == "completed" => {}
            "Page.downloadWillBegin" | "Page.downloadProgress" => {
                let (event, downloads) = (
                    event(),
                    &mut self.sessions.get_mut(session).expect("it is a page's").downloads,
                );
                let is_news =
                    if event.state == "canceled" { downloads.remove(&event.guid) } else { true };
                if event.state.is_empty() {
                    downloads.insert(event.guid);
                }
                if is_news {
                    self.emit(session, method, params);
                }
            }
            "Target.targetInfoChanged" => {
                let target = event().target_info.and_then(|info| Target::parse(&info));
                if target
                    .is_some_and(|target| self.owner(&target) == Some(self.sessions[session].agent))
                {
                    self.emit(session, method, params);
                }
            }
            _ if method.starts_with("Target.") || method.starts_with("Browser.") => {}
            _ => self.emit(session, method, params),
        }
    }

    fn handle_root_event(&mut self, method: &str, event: Event, params: &RawValue) {
        let target = event.target_info.and_then(|info| Target::parse(&info));
        let target = target
            .or_else(|| self.target(&event.target_id).cloned())
            .filter(|it| !it.context.is_empty());
        match (method, target) {
            ("Fetch.requestPaused", _) => {
                self.effects.push(Effect::PausedRequest(params.to_owned()))
            }
            ("Browser.downloadWillBegin", _) => {
                self.effects.push(Effect::DownloadBegins(params.to_owned()))
            }
            ("Browser.downloadProgress", _) => {
                self.effects.push(Effect::DownloadProgress(params.to_owned()))
            }
            ("Target.targetCreated", Some(target)) => {
                self.note_target(&target);
                self.report(&target, method, params);
                // The root session attaches to the other kinds, and they are offered then.
                if target.kind == "tab" {
                    self.offer(&target);
                }
            }
            ("Target.targetInfoChanged", Some(target)) if self.target(&target.id).is_some() => {
                self.note_target(&target);
                self.report(&target, method, params);
            }
            ("Target.targetCrashed", Some(target)) => {
                self.report(&target, method, params);
                // The renderer was killed by the watchdog, or by the kernel's OOM killer.
                if event.error_code == SIGKILL && target.is_page() {
                    self.tell(ROOT, "Target.closeTarget", json!({"targetId": target.id}));
                }
            }
            ("Target.targetDestroyed", Some(target)) => {
                self.report(&target, method, params);
                self.remove_target(&target.id);
            }
            _ => {}
        }
    }

    fn note_target(&mut self, target: &Target) {
        match self.targets.iter_mut().find(|known| known.id == target.id) {
            Some(known) => *known = target.clone(),
            None => self.targets.push(target.clone()),
        }
        self.note_visit(target);
    }

    fn remove_target(&mut self, id: &str) {
        self.targets.retain(|target| target.id != id);
        self.hidden.remove(id);
        for auto in self.sessions.values_mut().filter_map(|it| it.auto_attach.as_mut()) {
            auto.targets.remove(id);
        }
        for agent in self.agents.values_mut() {
            agent.windows.retain(|_, target| target != id);
        }
    }

    /// Passes an event about a target to the sessions that Chromium would tell.
    fn report(&mut self, target: &Target, method: &str, params: &RawValue) {
        let (owner, is_change) = (self.owner(target), method == "Target.targetInfoChanged");
        let listens = |session: &Session| {
            session.discover.as_ref().is_some_and(|filter| filter.passes(&target.kind))
                || (is_change
                    && session
                        .auto_attach
                        .as_ref()
                        .is_some_and(|it| it.targets.contains(&target.id)))
        };
        for id in keys(&self.sessions, |session| Some(session.agent) == owner && listens(session)) {
            self.emit(&id, method, params);
        }
    }

    fn attached(&mut self, parent: &str, event: Event, params: &RawValue) {
        let (id, is_waiting) = (event.session_id, event.waiting_for_debugger);
        let Some(mut target) = event.target_info.and_then(|info| Target::parse(&info)) else {
            return;
        };
        let is_browser = target.kind == "browser";
        if id == ROOT || self.sessions.contains_key(&id) || (is_browser && parent == ROOT) {
            return;
        }
        let announcer = match self.sessions.get(parent) {
            _ if parent == ROOT => self.find_receiver(&target),
            Some(session) => {
                if let Some(own) = session.target.as_ref().filter(|_| target.context.is_empty()) {
                    target.context = own.context.clone();
                }
                (is_browser || self.owner(&target) == Some(session.agent))
                    .then(|| parent.to_owned())
            }
            // The parent session is the service's own, or belongs to a client that has just left.
            None => return,
        };
        match announcer.filter(|it| self.has_room_for_session(self.sessions[it].agent, is_browser))
        {
            Some(announcer) => {
                let Session { client, agent, .. } = &self.sessions[&announcer];
                let session = Session {
                    client: client.clone(),
                    agent: *agent,
                    target: Some(target.clone()).filter(|_| !is_browser),
                    parent: parent.to_owned(),
                    announcer: announcer.clone(),
                    is_waiting,
                    ..Session::default()
                };
                self.add_session(&id, session);
                self.emit(&announcer, "Target.attachedToTarget", params);
            }
            None => self.release(parent, &id),
        }
        if parent == ROOT && self.is_one_too_many(&target) {
            self.tell(ROOT, "Target.closeTarget", json!({"targetId": target.id}));
        } else if parent == ROOT {
            self.offer(&target);
        }
    }

    fn is_one_too_many(&self, target: &Target) -> bool {
        target.is_page()
            && self
                .owner(target)
                .is_some_and(|agent| self.tabs(agent) > self.settings.max_tabs as usize)
    }

    /// Picks the client session that receives a new target while the target waits for a debugger.
    fn find_receiver(&mut self, target: &Target) -> Option<String> {
        let owner = self.owner(target).filter(|_| !self.is_one_too_many(target))?;
        let waits = |session: &Session| session.auto_attach.as_ref().is_some_and(|auto| auto.waits);
        let receiver =
            keys(&self.sessions, |it| it.agent == owner && it.wants(target) && waits(it)).pop()?;
        self.note_attached(&receiver, target);
        Some(receiver)
    }

    fn detached(&mut self, parent: &str, id: &str, params: &RawValue) {
        match self.sessions.get(id) {
            Some(session) if session.parent != parent => {}
            Some(session) if id == session.client || id == self.clients[&session.client].root => {
                self.hang_up(&session.client.clone(), "the page has closed");
            }
            Some(session) => {
                self.emit(&session.announcer.clone(), "Target.detachedFromTarget", params);
                self.forget(id);
            }
            None if id == ROOT => {}
            None => self.forget(id),
        }
    }
}
