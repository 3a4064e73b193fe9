//! A model of Chromium's targets that enforces no isolation itself. Each id names its owner, as in
//! `page~1~7`, so a test can see whose it is.

use std::collections::{BTreeMap, VecDeque};

use serde_json::{Value, json};

#[derive(Default)]
pub struct Chromium {
    pub input: VecDeque<String>,
    pub output: VecDeque<String>,
    pub contexts: Vec<String>,
    /// Each target, with its context.
    pub targets: BTreeMap<String, String>,
    /// Each session, with its parent and its target.
    pub sessions: BTreeMap<String, (String, String)>,
    /// The pages that have not started, with the session that each waits on.
    pub waiting: BTreeMap<String, String>,
    /// Every id that there has ever been.
    pub ids: Vec<String>,
}

pub fn owner(id: &str) -> &str {
    id.split('~').nth(1).unwrap_or_default()
}

impl Chromium {
    pub fn new_id(&mut self, kind: &str, owner: &str) -> String {
        self.ids.push(format!("{kind}~{owner}~{}.", self.ids.len()));
        self.ids.last().unwrap().clone()
    }

    pub fn info(&self, target: &str) -> Value {
        let kind = target.split('~').next();
        json!({
            "targetId": target,
            "type": kind,
            "url": "",
            "browserContextId": self.targets.get(target).cloned().unwrap_or_default(),
        })
    }

    pub fn event(&mut self, session: &str, method: &str, params: Value) {
        self.output.push_back(
            json!({"sessionId": session, "method": method, "params": params}).to_string(),
        );
    }

    pub fn open_page(&mut self, context: &str) -> String {
        let [_, page] = ["tab", "page"].map(|kind| {
            let target = self.new_id(kind, owner(context));
            self.targets.insert(target.clone(), context.into());
            self.event("", "Target.targetCreated", json!({"targetInfo": self.info(&target)}));
            target
        });
        let session = self.attach("", &page, true);
        self.waiting.insert(page.clone(), session);
        page
    }

    fn attach(&mut self, parent: &str, target: &str, is_waiting: bool) -> String {
        let session = self.new_id("session", owner(target));
        self.sessions.insert(session.clone(), (parent.into(), target.into()));
        let params = json!({
            "sessionId": session,
            "targetInfo": self.info(target),
            "waitingForDebugger": is_waiting,
        });
        self.event(parent, "Target.attachedToTarget", params);
        session
    }

    fn detach(&mut self, session: &str) {
        if let Some((parent, _)) = self.sessions.get(session).cloned() {
            self.event(&parent, "Target.detachedFromTarget", json!({"sessionId": session}));
            self.drop_session(session);
        }
    }

    fn drop_session(&mut self, session: &str) {
        self.sessions.remove(session);
        let children = self.sessions.iter().filter(|(_, (parent, _))| parent == session);
        children
            .map(|(id, _)| id.clone())
            .collect::<Vec<_>>()
            .iter()
            .for_each(|id| self.drop_session(id));
    }

    fn close(&mut self, target: &str) {
        let on_it = self.sessions.iter().filter(|(_, (_, own))| own == target);
        on_it.map(|(id, _)| id.clone()).collect::<Vec<_>>().iter().for_each(|id| self.detach(id));
        self.waiting.remove(target);
        if self.targets.remove(target).is_some() {
            self.event("", "Target.targetDestroyed", json!({"targetId": target}));
        }
    }

    /// Carries out the next command.
    pub fn step(&mut self) {
        let Some(text) = self.input.pop_front() else {
            return;
        };
        let command: Value = serde_json::from_str(&text).unwrap();
        let session = command["sessionId"].as_str().unwrap_or_default();
        if !session.is_empty() && !self.sessions.contains_key(session) {
            let error = json!({"code": -32001, "message": "Session with given id not found."});
            return self.output.push_back(json!({"id": command["id"], "error": error}).to_string());
        }
        let mut answer = json!({"id": command["id"], "sessionId": session});
        match self.execute(session, command["method"].as_str().unwrap(), &command["params"]) {
            Some(result) => answer["result"] = result,
            None => answer["error"] = json!({"code": -32000, "message": "no"}),
        }
        self.output.push_back(answer.to_string());
    }

    fn execute(&mut self, session: &str, method: &str, params: &Value) -> Option<Value> {
        let text = |name: &str| params[name].as_str().unwrap_or_default();
        let (target, context) = (text("targetId"), text("browserContextId"));
        match method {
            "Target.createBrowserContext" => {
                let context = self.new_id("context", text("proxyServer"));
                self.contexts.push(context.clone());
                return Some(json!({"browserContextId": context}));
            }
            "Target.createTarget" => {
                self.contexts.iter().find(|known| *known == context)?;
                return Some(json!({"targetId": self.open_page(context)}));
            }
            "Target.attachToTarget" => {
                self.targets.get(target)?;
                return Some(json!({"sessionId": self.attach(session, target, false)}));
            }
            "Target.getTargets" => {
                return Some(json!({
                    "targetInfos": self.targets.keys().map(|id| self.info(id)).collect::<Vec<_>>(),
                }));
            }
            "Target.getBrowserContexts" => {
                return Some(json!({"browserContextIds": self.contexts}));
            }
            "Storage.getCookies" => {
                return Some(json!({
                    "cookies": self.contexts.iter().filter(|id| context.is_empty() || *id == context).collect::<Vec<_>>(),
                }));
            }
            "Target.disposeBrowserContext" => {
                self.contexts.retain(|known| known != context);
                let inside = self.targets.iter().filter(|(_, own)| *own == context);
                inside
                    .map(|(id, _)| id.clone())
                    .collect::<Vec<_>>()
                    .iter()
                    .for_each(|id| self.close(id));
            }
            "Target.detachFromTarget" => {
                self.sessions.get(text("sessionId")).filter(|(parent, _)| parent == session)?;
                self.detach(text("sessionId"));
            }
            "Target.closeTarget" => self.close(target),
            "Runtime.runIfWaitingForDebugger" => {
                self.waiting.retain(|_, awaited| awaited != session)
            }
            _ => {}
        }
        Some(json!({}))
    }
}
