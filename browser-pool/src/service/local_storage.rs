//! Reads and writes a context's local storage, which only a page of each origin can do.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use super::Dispatcher;
use crate::router::{Origin, ROOT, check_web_url};

/// The limit for all of a sandbox's contexts together.
pub const MAX_MIB: u32 = 24;
/// This is a little shorter than the time that a pause waits for the save.
const READ_TIMEOUT: Duration = Duration::from_secs(25);
/// Frames may have changed an origin's storage without any tab showing it. Cached origins are
/// therefore read again, for up to this long.
const REREAD_TIME: Duration = Duration::from_secs(3);
const WRITE_TIMEOUT: Duration = Duration::from_secs(120);
const READ: &str = "JSON.stringify(
    Array.from({length: localStorage.length}, (_, index) => localStorage.key(index))
        .map(key => [key, localStorage.getItem(key)]))";

/// Each origin's storage, as the JSON text of a list of pairs. That form preserves strings that are
/// not valid Unicode.
pub type LocalStorage = BTreeMap<String, String>;

/// Reads the storage of `origins`. After a failure it still returns what it has read, and caches
/// that for the next call.
pub async fn read(
    dispatcher: &Arc<Dispatcher>,
    context: &str,
    mut origins: Vec<Origin>,
    began: Instant,
    room: &mut usize,
) -> (LocalStorage, Result<()>) {
    origins.sort_by_key(|origin| origin.storage.is_some());
    let mut unread = origins.iter().filter(|origin| origin.storage.is_none()).count();
    let scripts = origins.iter().map(|origin| (origin.name.clone(), READ.to_owned())).collect();
    let mut found: LocalStorage =
        origins.into_iter().filter_map(|it| Some((it.name, it.storage?))).collect();
    *room = room.saturating_sub(found.values().map(String::len).sum());
    let keep = |origin: String, pairs: &str| {
        let pairs = Some(pairs).filter(|pairs| *pairs != "[]");
        *room += found.remove(&origin).map_or(0, |old| old.len());
        *room = room
            .checked_sub(pairs.map_or(0, str::len))
            .with_context(|| format!("its local storage is over {MAX_MIB} MiB"))?;
        dispatcher.route(|router| router.note_storage(context, &origin, pairs));
        found.extend(pairs.map(|pairs| (origin, pairs.to_owned())));
        unread = unread.saturating_sub(1);
        Ok(unread > 0 || began.elapsed() < REREAD_TIME)
    };
    let outcome = run_in_origins(dispatcher, context, scripts, began + READ_TIMEOUT, keep).await;
    (found, outcome)
}

pub async fn write(
    dispatcher: &Arc<Dispatcher>,
    context: &str,
    storage: LocalStorage,
) -> Result<()> {
    let script = |(origin, pairs): (String, String)| {
        let script =
            format!("JSON.parse({}).forEach(pair => localStorage.setItem(...pair))", json!(pairs));
        dispatcher.route(|router| router.add_origin(context, &origin, Some(pairs)));
        (origin, script)
    };
    run_in_origins(
        dispatcher,
        context,
        storage.into_iter().map(script).collect(),
        Instant::now() + WRITE_TIMEOUT,
        |_, _| Ok(true),
    )
    .await
}

/// Runs each script in an empty, hidden page of its origin, with no request to that site. `take`
/// gets the strings that they give, and says whether to go on.
async fn run_in_origins(
    dispatcher: &Arc<Dispatcher>,
    context: &str,
    scripts: Vec<(String, String)>,
    deadline: Instant,
    mut take: impl FnMut(String, &str) -> Result<bool>,
) -> Result<()> {
    if scripts.is_empty() {
        return Ok(());
    }
    let page: String = {
        let _guard = dispatcher.hiding.lock().await;
        dispatcher.call_with(|router| router.call_hidden_page(context)).await?.need("targetId")?
    };
    let run = async {
        let session = dispatcher.attach_to(dispatcher.service_session(), &page).await?;
        dispatcher.route(|router| router.blank(&session));
        dispatcher.call(&session, "Network.enable", json!({})).await?;
        dispatcher
            .call(&session, "Network.setBypassServiceWorker", json!({"bypass": true}))
            .await?;
        dispatcher.call(&session, "Fetch.enable", json!({})).await?;
        for (origin, script) in scripts {
            dispatcher
                .call(&session, "Page.navigate", json!({"url": check_web_url(&origin)?.as_str()}))
                .await?;
            // HSTS may have led to another origin.
            let expression = format!("location.origin == {} ? {script} : undefined", json!(origin));
            let result: Value = dispatcher
                .get(&session, "Runtime.evaluate", json!({"expression": expression}), "result")
                .await?;
            if let Some(value) = result["value"].as_str()
                && !take(origin, value)?
            {
                break;
            }
        }
        Ok(())
    };
    let result =
        timeout_at(deadline, run).await.context("its local storage took too long").flatten();
    dispatcher.route(|router| router.tell(ROOT, "Target.closeTarget", json!({"targetId": page})));
    result
}
