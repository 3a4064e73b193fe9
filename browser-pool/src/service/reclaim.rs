//! Gives back the memory of the documents that a sandbox's tabs have left, while its agent thinks.
//! Chromium would keep them until a renderer has allocated much more.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::time::{sleep, timeout};

use super::Dispatcher;
use super::page_session::PageSession;
use crate::router::AgentId;

/// An agent that has sent no command for this long is taken to wait for its model.
const QUIET_TIME: Duration = Duration::from_millis(700);
const COLLECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Never returns.
pub async fn keep_reclaiming(dispatcher: Arc<Dispatcher>, agent: AgentId) {
    // The URL that each page had when it was last collected.
    let (mut collected, mut last_count) = (HashMap::new(), None);
    loop {
        sleep(QUIET_TIME).await;
        let count = dispatcher.route(|router| router.answered_commands(agent));
        if std::mem::replace(&mut last_count, count) != count || count.is_none() {
            continue;
        }
        let shown: HashMap<_, _> = dispatcher.route(|router| {
            let own = router.pages().filter(|page| router.owner(page) == Some(agent));
            own.map(|page| (page.id.clone(), page.url.clone())).collect()
        });
        for (page, url) in &shown {
            if collected.get(page) != Some(url) && url != "about:blank" {
                let collect = async {
                    let session = PageSession::new(&dispatcher, page).await?;
                    session.call("HeapProfiler.collectGarbage", json!({})).await
                };
                // The page may have closed, or be stuck.
                let _ = timeout(COLLECT_TIMEOUT, collect).await;
            }
        }
        collected = shown;
    }
}
