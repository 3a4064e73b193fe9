//! The agents' `browser` tool: one action in the current tab, and then what that tab shows.
//!
//! Each action connects as a client of the router, so it can do nothing that another client can't.

mod client;
mod listing;
mod references;

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use sandboxd_api::{BrowserAction, BrowserActionKind as Kind, BrowserView};
use serde::Deserialize;
use serde_json::json;
use tokio::time::{sleep, timeout};

use self::client::{Client, Text};
use self::listing::short;
use self::references::References;
use super::session::SandboxSession;

const ACT: &str = include_str!("act.js");
const SETTLE: &str = include_str!("settle.js");
const ACTION_TIMEOUT: Duration = Duration::from_secs(90);
/// How long an action waits for an earlier one, or for a person who has taken over.
const TURN_TIMEOUT: Duration = Duration::from_secs(120);
const POPUP_DELAY: Duration = Duration::from_millis(100);
const POPUP_ATTEMPTS: usize = 30;
/// A page that redirects takes each script down with it.
const READ_ATTEMPTS: usize = 5;

/// What lasts from one action to the next.
#[derive(Default)]
pub struct Tool {
    current: String,
    seen_tabs: HashSet<String>,
    references: References,
}

struct Tab {
    id: String,
    title: String,
    url: String,
    is_popup: bool,
}

pub async fn act(session: &SandboxSession, action: &BrowserAction) -> Result<BrowserView> {
    let taken = |_| anyhow!("a person has taken over the browser; try again when they are done");
    let mut tool = timeout(TURN_TIMEOUT, session.tool.lock()).await.map_err(taken)?;
    let work = async { tool.act(&mut Client::connect(session).await?, action).await };
    let late = |_| anyhow!("the page gave no answer in {} s", ACTION_TIMEOUT.as_secs());
    timeout(ACTION_TIMEOUT, work).await.map_err(late)?
}

impl Tool {
    async fn act(
        &mut self,
        client: &mut Client<'_>,
        action: &BrowserAction,
    ) -> Result<BrowserView> {
        let tabs = self.follow_tabs(client).await?;
        let session = client.attach(&self.current).await?;
        match action.action {
            Kind::Screenshot => {
                let params = json!({"format": "jpeg", "quality": 80});
                let shot = client.call(&session, "Page.captureScreenshot", params).await?;
                return Ok(BrowserView { text: None, jpeg: shot.get("data")? });
            }
            Kind::Open => open(client, &session, &action.url).await?,
            Kind::Read => {}
            Kind::Back => drop(client.evaluate(&session, "history.back()").await?),
            Kind::Click | Kind::Type => self.use_element(client, action).await?,
            Kind::Switch => {
                let tab = tabs.get((action.tab as usize).wrapping_sub(1));
                let missing =
                    || format!("there is no tab {}; the last is {}", action.tab, tabs.len());
                self.current = tab.with_context(missing)?.id.clone();
            }
            Kind::Close => {
                client.call("", "Target.closeTarget", json!({"targetId": self.current})).await?;
                while client.pages().contains(&self.current) {
                    sleep(POPUP_DELAY).await;
                }
            }
        }
        for _ in 1..READ_ATTEMPTS {
            if let Ok((text, true)) = self.read(client, action.part).await {
                return Ok(BrowserView { text: Some(text), jpeg: None });
            }
        }
        Ok(BrowserView { text: Some(self.read(client, action.part).await?.0), jpeg: None })
    }

    /// Lists the tabs, oldest first. A new popup becomes the current one, and so does the newest
    /// tab if the current one has closed.
    async fn follow_tabs(&mut self, client: &mut Client<'_>) -> Result<Vec<Tab>> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Info {
            target_id: String,
            title: Text,
            url: Text,
            opener_id: Option<String>,
        }
        if client.pages().is_empty() {
            client.call("", "Target.createTarget", json!({"url": "about:blank"})).await?;
        }
        let infos: Vec<Info> =
            client.call("", "Target.getTargets", json!({})).await?.need("targetInfos")?;
        let describe = |id: String| {
            let Info { title, url, opener_id, .. } = infos.iter().find(|it| it.target_id == id)?;
            Some(Tab {
                id,
                title: title.0.clone(),
                url: url.0.clone(),
                is_popup: opener_id.is_some(),
            })
        };
        let tabs: Vec<_> = client.pages().into_iter().filter_map(describe).collect();
        let popup = tabs.iter().rfind(|tab| tab.is_popup && !self.seen_tabs.contains(&tab.id));
        let current = popup.or(tabs.iter().find(|tab| tab.id == self.current)).or(tabs.last());
        self.current = current.context("the tab has just closed; try again")?.id.clone();
        self.seen_tabs = tabs.iter().map(|tab| tab.id.clone()).collect();
        Ok(tabs)
    }

    async fn use_element(&mut self, client: &mut Client<'_>, action: &BrowserAction) -> Result<()> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Remote {
            object_id: Option<String>,
            value: Option<Text>,
            description: Option<Text>,
        }
        let number = action.element;
        let missing = || format!("the page has no element {number}; `read` it for current numbers");
        let resolve = async {
            let element = self.references.find(&self.current, number)?;
            let session = client.attach(&element.target).await.ok()?;
            if client.document(&session).await.ok()? != element.document {
                return None;
            }
            let node = json!({"backendNodeId": element.node});
            let found = client.call(&session, "DOM.resolveNode", node).await.ok()?;
            Some((session, found.need::<Remote>("object").ok()?.object_id?))
        };
        let (session, object) = resolve.await.with_context(missing)?;
        let params = json!({
            "objectId": object,
            "functionDeclaration": ACT,
            "arguments": [{"value": action}],
            "userGesture": true,
        });
        let result: Remote = match client.call(&session, "Runtime.callFunctionOn", params).await {
            // A click may close its own popup.
            Err(_) if !client.is_attached(&session) => return Ok(()),
            answer => answer?.need("result")?,
        };
        match result.value.or(result.description) {
            Some(Text(failure)) => bail!("{}", short(&failure, 500)),
            None => Ok(()),
        }
    }

    /// Also says whether the tab has stayed as it was meanwhile. If it began to leave its page,
    /// Chromium holds the next attempt until the new page has come.
    async fn read(&mut self, client: &mut Client<'_>, part: u32) -> Result<(String, bool)> {
        self.follow_tabs(client).await?;
        let (tab, session) = (self.current.clone(), client.attach(&self.current).await?);
        client.leaving.clear();
        client.evaluate(&session, SETTLE).await?;
        let lines = listing::list(client, &mut self.references, &tab).await?;
        for _ in 0..if std::mem::take(&mut client.expects_popup) { POPUP_ATTEMPTS } else { 0 } {
            if client.pages().iter().any(|page| !self.seen_tabs.contains(page)) {
                break;
            }
            sleep(POPUP_DELAY).await;
        }
        let tabs = self.follow_tabs(client).await?;
        let name = |tab: &Tab, most| {
            format!("{} <{}>", short(&tab.title, most), short(&tab.url, 2 * most))
        };
        let mut blocks =
            Vec::from_iter(tabs.iter().filter(|it| it.id == tab).map(|it| name(it, 250)));
        if tabs.len() > 1 {
            let mark = |it: &Tab| if it.id == tab { " (this one)" } else { "" };
            let line = |(number, it)| format!("Tab {number}{}: {}", mark(it), name(it, 30));
            blocks.push((1..).zip(&tabs).map(line).collect::<Vec<_>>().join("\n"));
        }
        blocks.extend(listing::part(&lines, part));
        Ok((blocks.join("\n\n"), self.current == tab && !client.leaving.contains(&tab)))
    }
}

async fn open(client: &mut Client<'_>, session: &str, url: &str) -> Result<()> {
    ensure!(!url.is_empty(), "`open` needs a url");
    let has_scheme = url.contains("://") || url.starts_with("about:") || url.starts_with("data:");
    let full = if has_scheme { url.to_owned() } else { format!("http://{url}") };
    let answer = client.call(session, "Page.navigate", json!({"url": full})).await?;
    match answer.get::<String>("errorText")? {
        None => Ok(()),
        Some(why) if why.contains("SOCKS") => bail!(
            "{url:.500} did not open: nothing listens there, or the sandbox's network rules forbid it"
        ),
        Some(why) => bail!("{url:.500} did not open: {why}"),
    }
}
