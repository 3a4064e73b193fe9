//! What follows a sandbox from one browser to the next: cookies, local storage and open URLs.
//!
//! It is a file on the guest's own disk, so every kind of snapshot has it. The guest may write
//! anything there, and gains by that only what a client could do.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::Hub;
use super::sandbox::User;
use super::seat::Seat;
use crate::router::{
    ContextView, MAX_CONTEXTS, MAX_ORIGINS, Params, ROOT, Raw, check_page_url, check_shape,
    check_web_url,
};
use crate::settings::mib;

const PATH: &str = "/var/lib/sandboxd/browser.json";
const FORMAT: u32 = 1;
const MAX_MIB: u32 = 64;
/// In the file, quotes take more room.
const MAX_STORAGE_MIB: u32 = 24;
/// For local storage. A pause waits a little longer.
const SAVE_PATIENCE: Duration = Duration::from_secs(25);
const RESTORE_PATIENCE: Duration = Duration::from_secs(120);
const READ_STORAGE: &str = "JSON.stringify(
    Array.from({length: localStorage.length}, (_, index) => localStorage.key(index))
        .map(key => [key, localStorage.getItem(key)]))";
/// How often a list of cookies is offered, whole or in parts.
const MAX_COOKIE_CALLS: usize = 1000;
/// How long the first client waits for the tabs to show their pages.
const LOAD_PATIENCE: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(5);
const BLANK: &str = "about:blank";

#[derive(Serialize, Deserialize)]
struct State {
    format: u32,
    /// The default one first.
    contexts: Vec<Context>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Context {
    proxy: Option<String>,
    cookies: Vec<Raw>,
    /// By origin, as the JSON of a list of pairs. That keeps strings that are not Unicode.
    local_storage: BTreeMap<String, String>,
    urls: Vec<String>,
}

/// If not all local storage can be saved, the rest of the state is, and this still fails.
pub async fn save(seat: &Seat) -> Result<()> {
    let (hub, deadline) = (&seat.hub, Instant::now() + SAVE_PATIENCE);
    let save = async {
        let (mut contexts, mut room, mut outcome) = (Vec::new(), mib(MAX_STORAGE_MIB), Ok(()));
        for view in hub.route(|router| router.lasting_contexts(seat.agent)) {
            let ContextView { id, proxy, origins, mut urls } = view;
            let cookies = hub
                .get(ROOT, "Storage.getCookies", json!({"browserContextId": id}), "cookies")
                .await?;
            urls.retain(|url| !url.starts_with("blob:"));
            let mut local_storage = BTreeMap::new();
            let keep = |origin: String, pairs: &str| {
                if pairs == "[]" {
                    hub.route(|router| router.forget_origin(&id, &origin));
                } else {
                    room = room.checked_sub(pairs.len()).with_context(|| {
                        format!("its local storage is over {MAX_STORAGE_MIB} MiB")
                    })?;
                    local_storage.insert(origin, pairs.to_owned());
                }
                Ok(())
            };
            let scripts =
                origins.into_iter().map(|origin| (origin, READ_STORAGE.to_owned())).collect();
            outcome = outcome.and(visit(hub, &id, scripts, deadline, keep).await);
            contexts.push(Context { proxy, cookies, local_storage, urls });
        }
        let json = serde_json::to_vec(&State { format: FORMAT, contexts })?;
        ensure!(json.len() <= mib(MAX_MIB), "it is over {MAX_MIB} MiB");
        seat.sandbox.write(PATH, User::Root, json.into()).await?;
        outcome
    };
    save.await.context("saving the browser's state")
}

/// A sandbox that has no state gets one blank tab.
pub async fn restore(seat: &Seat) -> Result<()> {
    let (hub, unreadable) = (&seat.hub, || {
        format!(
            "reading the browser's state from {PATH} in the sandbox; without that file, the browser starts empty"
        )
    });
    let bytes = seat.sandbox.read(PATH, User::Root, MAX_MIB).await.with_context(unreadable)?;
    let mut contexts =
        bytes.map_or(Ok(Vec::new()), |bytes| parse(&bytes)).with_context(unreadable)?;
    if contexts.is_empty() {
        contexts.push(Context::default());
    }
    if contexts[0].urls.is_empty() {
        contexts[0].urls.push(BLANK.into());
    }
    let mut loading = Vec::new();
    let mut tabs_left = hub.settings.max_tabs as usize;
    for Context { proxy, cookies, local_storage, urls } in contexts {
        let proxy = seat.proxies.get(proxy)?;
        let id: String = hub
            .call_with(|router| router.call_new_context(seat.agent, proxy))
            .await?
            .need("browserContextId")?;
        set_cookies(hub, &id, &cookies).await;
        let fill = |pairs| {
            format!("JSON.parse({}).forEach(pair => localStorage.setItem(...pair))", json!(pairs))
        };
        local_storage.keys().for_each(|origin| hub.route(|router| router.note_origin(&id, origin)));
        let scripts =
            local_storage.into_iter().map(|(origin, pairs)| (origin, fill(pairs))).collect();
        visit(hub, &id, scripts, Instant::now() + RESTORE_PATIENCE, |_, _| Ok(()))
            .await
            .with_context(unreadable)?;
        for url in urls.iter().filter_map(|url| check_page_url(url).ok()).take(tabs_left) {
            let tab = json!({"url": url.as_str(), "browserContextId": id});
            let page: String = hub.get(ROOT, "Target.createTarget", tab, "targetId").await?;
            loading.extend((url.as_str() != BLANK).then_some(page));
            tabs_left -= 1;
        }
    }
    // A page has no URL until its first document is there.
    let is_loading = |page: &String| {
        hub.route(|router| router.target(page).is_some_and(|page| page.url.is_empty()))
    };
    let loaded = async {
        while loading.iter().any(is_loading) {
            sleep(POLL_INTERVAL).await;
        }
    };
    let _ = timeout(LOAD_PATIENCE, loaded).await;
    Ok(())
}

fn parse(bytes: &[u8]) -> Result<Vec<Context>> {
    #[derive(Deserialize)]
    struct Seal {
        format: u32,
    }
    check_shape(std::str::from_utf8(bytes)?).map_err(anyhow::Error::msg)?;
    let Seal { format } = serde_json::from_slice(bytes)?;
    ensure!(format == FORMAT, "it has format {format}, and this sandboxd reads format {FORMAT}");
    let State { contexts, .. } = serde_json::from_slice(bytes)?;
    ensure!(contexts.len() <= MAX_CONTEXTS, "it has over {MAX_CONTEXTS} contexts");
    for context in &contexts {
        ensure!(
            context.local_storage.len() <= MAX_ORIGINS,
            "a context has over {MAX_ORIGINS} origins"
        );
    }
    Ok(contexts)
}

/// One cookie that Chromium won't take back, such as one that has expired, fails its whole call.
async fn set_cookies(hub: &Arc<Hub>, context: &str, cookies: &[Raw]) {
    let mut batches = vec![cookies];
    for _ in 0..MAX_COOKIE_CALLS {
        let Some(batch) = batches.pop() else { break };
        let mut params = Params::default();
        params.set("cookies", batch);
        params.set("browserContextId", context);
        if !batch.is_empty()
            && hub.call(ROOT, "Storage.setCookies", params).await.is_err()
            && batch.len() > 1
        {
            batches.extend(batch.chunks(batch.len().div_ceil(2)));
        }
    }
}

/// Runs each script in an empty, hidden page of its origin, with no request to that site. `take` gets
/// the strings that they give.
async fn visit(
    hub: &Arc<Hub>,
    context: &str,
    scripts: Vec<(String, String)>,
    deadline: Instant,
    mut take: impl FnMut(String, &str) -> Result<()>,
) -> Result<()> {
    if scripts.is_empty() {
        return Ok(());
    }
    let page: String = {
        let _turn = hub.hiding.lock().await;
        hub.call_with(|router| router.call_hidden_page(context)).await?.need("targetId")?
    };
    let run = async {
        let session = hub.attach_to(hub.side(), &page).await?;
        hub.route(|router| router.blank(&session));
        hub.call(&session, "Network.enable", json!({})).await?;
        hub.call(&session, "Network.setBypassServiceWorker", json!({"bypass": true})).await?;
        hub.call(&session, "Fetch.enable", json!({})).await?;
        for (origin, script) in scripts {
            hub.call(&session, "Page.navigate", json!({"url": check_web_url(&origin)?.as_str()}))
                .await?;
            // HSTS may have led to another origin.
            let expression = format!("location.origin == {} ? {script} : undefined", json!(origin));
            let result: Value = hub
                .get(&session, "Runtime.evaluate", json!({"expression": expression}), "result")
                .await?;
            if let Some(value) = result["value"].as_str() {
                take(origin, value)?;
            }
        }
        Ok(())
    };
    let result =
        timeout_at(deadline, run).await.context("its local storage took too long").flatten();
    hub.route(|router| router.tell(ROOT, "Target.closeTarget", json!({"targetId": page})));
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_stays_readable_and_a_later_one_is_refused_by_its_number() {
        let text = r#"{"format":1,"contexts":[{"proxy":null,"cookies":[{"name":"a"}],"localStorage":{"https://a.org":"[[\"k\",\"v\"]]"},"urls":["https://a.org/"]}]}"#;
        let contexts = parse(text.as_bytes()).unwrap();
        assert_eq!(serde_json::to_string(&State { format: 1, contexts }).unwrap(), text);
        assert!(
            parse(br#"{"format":2,"contexts":3}"#)
                .is_err_and(|error| error.to_string().contains("format 2"))
        );
    }
}
