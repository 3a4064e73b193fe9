//! The tool's connection to the router.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Deserializer};
use serde_bytes::ByteBuf;
use serde_json::{Value, json};

use crate::router::{Command, Params, Proxy, Raw};
use crate::service::session::SandboxSession;
use crate::service::socket::{Queue, Registration};

/// Any JSON value, as text. A page's strings may have lone surrogates, which a `String` refuses.
#[derive(Debug, Default)]
pub struct Text(pub String);

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = Raw::deserialize(deserializer)?;
        let bytes = serde_json::from_str::<ByteBuf>(raw.get());
        Ok(Self(bytes.map_or_else(|_| raw.get().into(), |it| String::from_utf8_lossy(&it).into())))
    }
}

#[derive(Deserialize)]
struct Message {
    id: Option<u32>,
    method: Option<String>,
    #[serde(rename = "sessionId", default)]
    session: String,
    #[serde(alias = "params", alias = "error", default)]
    result: Params,
}

pub struct Client<'a> {
    sandbox: &'a SandboxSession,
    registration: Registration,
    queue: Queue,
    last_id: u32,
    /// By their targets.
    sessions: HashMap<String, String>,
    /// The frames that have begun to load another page.
    pub leaving: HashSet<String>,
    pub expects_popup: bool,
}

impl<'a> Client<'a> {
    pub async fn connect(sandbox: &'a SandboxSession) -> Result<Self> {
        let (registration, queue) = Registration::new(sandbox, None).await?;
        let (sessions, leaving) = Default::default();
        Ok(Self {
            sandbox,
            registration,
            queue,
            last_id: 0,
            sessions,
            leaving,
            expects_popup: false,
        })
    }

    /// The ids of the sandbox's pages, oldest first.
    pub fn pages(&self) -> Vec<String> {
        self.sandbox.dispatcher.route(|router| {
            let own = router.pages().filter(|page| router.owner(page) == Some(self.sandbox.agent));
            own.map(|page| page.id.clone()).collect()
        })
    }

    /// Whether a frame has a process of its own.
    pub fn is_target(&self, frame: &str) -> bool {
        self.sandbox.dispatcher.route(|router| router.owns_target(self.sandbox.agent, frame))
    }

    pub fn is_attached(&self, session: &str) -> bool {
        self.sessions.values().any(|known| known == session)
    }

    fn post(&mut self, session: &str, method: &str, params: Value) -> Result<u32> {
        self.last_id += 1;
        let command =
            json!({"id": self.last_id, "sessionId": session, "method": method, "params": params});
        let command = Command::parse(&command.to_string()).map_err(|answer| anyhow!(answer))?;
        let (client, proxy) = (&self.registration.id, Proxy::default());
        self.sandbox
            .dispatcher
            .route(|router| router.handle_client_command(client, command, &proxy));
        Ok(self.last_id)
    }

    /// The session `""` is the browser's. Every dialog that opens meanwhile is accepted.
    pub async fn call(&mut self, session: &str, method: &str, params: Value) -> Result<Params> {
        let wanted = self.post(session, method, params)?;
        loop {
            let text = self.queue.next().await.context("the browser hung up; try again")?;
            let Ok(Message { id, method, session: sender, result }) = serde_json::from_str(&text)
            else {
                continue;
            };
            match method.as_deref() {
                Some("Page.javascriptDialogOpening") => {
                    self.post(&sender, "Page.handleJavaScriptDialog", json!({"accept": true}))?;
                }
                Some("Page.frameRequestedNavigation" | "Page.frameStartedLoading") => {
                    self.leaving.extend(result.get("frameId")?);
                }
                // No answer comes to what was pending on that session.
                Some("Target.detachedFromTarget") => {
                    let ended: String = result.need("sessionId")?;
                    self.sessions.retain(|_, known| *known != ended);
                    ensure!(ended != session, "the tab or its frame has just closed");
                }
                Some("Page.windowOpen") => self.expects_popup = true,
                // No result of ours has this field, which every error has.
                None if id == Some(wanted) => match result.get::<Text>("message")? {
                    Some(Text(why)) => bail!("the browser refused: {why:.500}"),
                    None => return Ok(result),
                },
                _ => {}
            }
        }
    }

    /// Returns a session on a page or a frame.
    pub async fn attach(&mut self, target: &str) -> Result<String> {
        if let Some(session) = self.sessions.get(target) {
            return Ok(session.clone());
        }
        let params = json!({"targetId": target, "flatten": true});
        let session: String =
            self.call("", "Target.attachToTarget", params).await?.need("sessionId")?;
        // A page that spins does not answer, and `open` must still lead away from it.
        self.post(&session, "Page.enable", json!({}))?;
        self.sessions.insert(target.into(), session.clone());
        Ok(session)
    }

    pub async fn evaluate(&mut self, session: &str, expression: &str) -> Result<Params> {
        let params = json!({"expression": expression, "awaitPromise": true, "userGesture": true});
        self.call(session, "Runtime.evaluate", params).await
    }

    /// An id that changes whenever the session's own frame loads another document.
    pub async fn document(&mut self, session: &str) -> Result<String> {
        let tree: Params =
            self.call(session, "Page.getFrameTree", json!({})).await?.need("frameTree")?;
        Ok(tree.need::<Params>("frame")?.need("loaderId")?)
    }
}
