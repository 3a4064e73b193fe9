//! The browser tool. Each call connects anew, and finds the tab as the last one left it.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::{SinkExt, TryStreamExt};
use reqwest::{Upgraded, header};
use rmcp::model::ContentBlock;
use sandboxd_client::{Guest, open};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};

use super::content::{clip, image_of_base64};

const PAGE_JS: &str = include_str!("../../../../sdk-python/src/sandboxd/langchain/page.js");
const MAX_MESSAGE_BYTES: usize = 8 << 20;
const CALL_TIMEOUT: Duration = Duration::from_secs(90);
/// A page that redirects takes each script down with it.
const READ_ATTEMPTS: usize = 5;
const LEAVING: [&str; 2] = ["Page.frameRequestedNavigation", "Page.frameStartedLoading"];

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Action {
    Open,
    Read,
    Click,
    Type,
    Back,
    Screenshot,
}

#[derive(Serialize, Deserialize)]
pub struct Request {
    action: Action,
    url: String,
    element: u32,
    text: String,
    submit: bool,
    part: u32,
}

pub async fn run(guest: &Guest, request: Request) -> Result<ContentBlock> {
    let endpoint = guest.client.open_browser(&guest.id).await?;
    let upgrade = (guest.client.http.get(endpoint.http_url))
        .header(header::CONNECTION, "upgrade")
        .header(header::UPGRADE, "websocket")
        .header(header::SEC_WEBSOCKET_VERSION, 13)
        .header(header::SEC_WEBSOCKET_KEY, generate_key());
    let socket = open(upgrade).await?.upgrade().await?;
    let config = WebSocketConfig::default().max_message_size(Some(MAX_MESSAGE_BYTES));
    let socket = WebSocketStream::from_raw_socket(socket, Role::Client, Some(config)).await;
    let late = |_| anyhow!("the page gave no answer in {} s", CALL_TIMEOUT.as_secs());
    let tab = Tab { socket, last_id: 0, session: None, target: Value::Null, is_leaving: false };
    tokio::time::timeout(CALL_TIMEOUT, tab.act(request)).await.map_err(late)?
}

struct Tab {
    socket: WebSocketStream<Upgraded>,
    last_id: u32,
    session: Option<Value>,
    target: Value,
    is_leaving: bool,
}

impl Tab {
    async fn post(&mut self, method: &str, params: Value) -> Result<u32> {
        self.last_id += 1;
        let mut command = json!({"id": self.last_id, "method": method, "params": params});
        if let Some(session) = &self.session {
            command["sessionId"] = session.clone();
        }
        self.socket.send(command.to_string().into()).await?;
        Ok(self.last_id)
    }

    async fn call(&mut self, method: &str, params: Value) -> Result<Value> {
        let wanted = self.post(method, params).await?;
        loop {
            let frame = self.socket.try_next().await?.context("the browser hung up; try again")?;
            let message: Value = serde_json::from_slice(&frame.into_data()).unwrap_or_default();
            if message["method"] == "Page.javascriptDialogOpening" {
                self.post("Page.handleJavaScriptDialog", json!({"accept": true})).await?;
            } else if LEAVING.contains(&text(&message["method"])) {
                self.is_leaving |= message["params"]["frameId"] == self.target;
            } else if message["id"] == wanted {
                let error = &message["error"];
                ensure!(error.is_null(), "the browser refused: {}", text(&error["message"]));
                return Ok(message["result"].clone());
            }
        }
    }

    async fn attach(&mut self) -> Result<()> {
        let targets = self.call("Target.getTargets", json!({})).await?;
        let pages = targets["targetInfos"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|it| it["type"] == "page");
        let page = match pages.min_by_key(|it| (it["openerId"].is_string(), text(&it["targetId"])))
        {
            Some(page) => page.clone(),
            None => self.call("Target.createTarget", json!({"url": "about:blank"})).await?,
        };
        self.target = page["targetId"].clone();
        let params = json!({"targetId": self.target, "flatten": true});
        self.session = Some(self.call("Target.attachToTarget", params).await?["sessionId"].clone());
        // A page that spins does not answer, and `open` must still lead away from it.
        self.post("Page.enable", json!({})).await.map(drop)
    }

    async fn perform(&mut self, request: &Request) -> Result<String> {
        let script = format!("({PAGE_JS})({})", json!(request));
        let params = json!({
            "expression": script,
            "awaitPromise": true,
            "returnByValue": true,
            "userGesture": true,
        });
        let result = &self.call("Runtime.evaluate", params).await?["result"];
        Ok(clip(result["value"].as_str().unwrap_or(text(&result["description"]))))
    }

    async fn open(&mut self, url: &str) -> Result<()> {
        ensure!(!url.is_empty(), "`open` needs a url");
        let has_scheme =
            url.contains("://") || url.starts_with("about:") || url.starts_with("data:");
        let full = if has_scheme { url.to_owned() } else { format!("http://{url}") };
        match self.call("Page.navigate", json!({"url": full})).await?["errorText"].as_str() {
            None => Ok(()),
            Some(why) if why.contains("SOCKS") => bail!(
                "{url} did not open: nothing listens there, or the sandbox's network rules forbid \
                 it"
            ),
            Some(why) => bail!("{url} did not open: {why}"),
        }
    }

    async fn act(mut self, request: Request) -> Result<ContentBlock> {
        self.attach().await?;
        match request.action {
            Action::Screenshot => {
                let params = json!({"format": "jpeg", "quality": 80});
                let shot = self.call("Page.captureScreenshot", params).await?;
                return Ok(image_of_base64(text(&shot["data"])));
            }
            Action::Open => self.open(&request.url).await?,
            Action::Read => {}
            Action::Click | Action::Type | Action::Back => {
                let failure = self.perform(&request).await?;
                ensure!(failure.is_empty(), "{failure}");
            }
        }
        self.read(&Request { action: Action::Read, ..request }).await.map(ContentBlock::text)
    }

    /// A page that began to leave is read again. Chromium holds that until the next has come.
    async fn read(&mut self, request: &Request) -> Result<String> {
        for _ in 1..READ_ATTEMPTS {
            self.is_leaving = false;
            match self.perform(request).await {
                Ok(listing) if !self.is_leaving => return Ok(listing),
                _ => {}
            }
        }
        self.perform(request).await
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
