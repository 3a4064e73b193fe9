//! Reads and restores what a tab has beyond its URL: session storage, form values and its scroll
//! position. To us that is only a text, which `tab_state.js` writes and reads.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use tokio::time::timeout;

use super::Dispatcher;
use super::page_session::{PageSession, WORLD};

/// The limit for all of a sandbox's tabs together.
pub const MAX_MIB: u32 = 8;
const SCRIPT: &str = include_str!("tab_state.js");
/// A page that spins or shows a dialog never answers.
const READ_TIMEOUT: Duration = Duration::from_secs(5);

/// It is empty if the tab has nothing to keep, or doesn't answer.
pub async fn read(dispatcher: &Arc<Dispatcher>, page: &str) -> String {
    let read = async {
        PageSession::new(dispatcher, page).await?.evaluate(format!("{SCRIPT}.read()")).await
    };
    match timeout(READ_TIMEOUT, read).await {
        Ok(Ok(result)) => result["value"].as_str().unwrap_or_default().to_owned(),
        _ => String::new(),
    }
}

/// Leads a blank page to `url`, and returns when it is as `state` says.
pub async fn restore(
    dispatcher: &Arc<Dispatcher>,
    page: &str,
    url: &str,
    state: &str,
) -> Result<()> {
    let tab = PageSession::new(dispatcher, page).await?;
    let call = |name| format!("{SCRIPT}.{name}(JSON.parse({}))", json!(state));
    tab.call("Page.enable", json!({})).await?;
    let script = json!({"source": call("restoreStorage"), "worldName": WORLD});
    let added = tab.call("Page.addScriptToEvaluateOnNewDocument", script).await?;
    tab.call("Page.navigate", json!({"url": url})).await?;
    // This is answered by the new document, so that has run the script.
    tab.call("Runtime.evaluate", json!({"expression": "0"})).await?;
    tab.call("Page.removeScriptToEvaluateOnNewDocument", added).await?;
    tab.call("Page.disable", json!({})).await?;
    tab.evaluate(call("restoreView")).await.map(drop)
}
