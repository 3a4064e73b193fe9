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
use tokio::time::{sleep, timeout};

use super::Hub;
use super::sandbox::User;
use super::seat::Seat;
use crate::router::{ContextView, MAX_CONTEXTS, MAX_ORIGINS, ROOT, check_page_url, check_web_url};
use crate::settings::mib;

const PATH: &str = "/var/lib/sandboxd/browser.json";
const FORMAT: u32 = 1;
const MAX_MIB: u32 = 64;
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
    cookies: Vec<Value>,
    /// By origin, as the JSON of a list of pairs. That keeps strings that are not Unicode.
    local_storage: BTreeMap<String, String>,
    urls: Vec<String>,
}

pub async fn save(seat: &Seat) -> Result<()> {
    let save = async {
        let mut state = State { format: FORMAT, contexts: Vec::new() };
        for view in seat.hub.route(|router| router.lasting_contexts(seat.agent)) {
            state.contexts.push(read_context(&seat.hub, view).await?);
        }
        let json = serde_json::to_vec(&state)?;
        ensure!(json.len() <= mib(MAX_MIB), "its cookies and local storage are over {MAX_MIB} MiB");
        seat.sandbox.write(PATH, User::Root, json.into()).await.map(drop)
    };
    save.await.context("saving the browser's state")
}

async fn read_context(hub: &Arc<Hub>, view: ContextView) -> Result<Context> {
    let ContextView { id, proxy, origins, mut urls } = view;
    let cookies =
        hub.get(ROOT, "Storage.getCookies", json!({"browserContextId": id}), "cookies").await?;
    let script = "JSON.stringify(Array.from({length: localStorage.length}, (_, i) => localStorage.key(i)).map(key => [key, localStorage.getItem(key)]))";
    let mut local_storage =
        visit(hub, &id, origins.into_iter().map(|origin| (origin, script.to_owned())).collect())
            .await?;
    for (origin, _) in local_storage.extract_if(.., |_, pairs| pairs == "[]") {
        hub.route(|router| router.forget_origin(&id, &origin));
    }
    urls.retain(|url| !url.starts_with("blob:"));
    Ok(Context { proxy, cookies, local_storage, urls })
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
        visit(
            hub,
            &id,
            local_storage.into_iter().map(|(origin, pairs)| (origin, fill(pairs))).collect(),
        )
        .await?;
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
async fn set_cookies(hub: &Arc<Hub>, context: &str, cookies: &[Value]) {
    let mut batches = vec![cookies];
    while let Some(batch) = batches.pop() {
        let params = json!({"cookies": batch, "browserContextId": context});
        if !batch.is_empty()
            && hub.call(ROOT, "Storage.setCookies", params).await.is_err()
            && batch.len() > 1
        {
            batches.extend(batch.chunks(batch.len().div_ceil(2)));
        }
    }
}

/// Runs each script in an empty, hidden page of its origin, with no request to that site. Returns
/// the strings that they give.
async fn visit(
    hub: &Arc<Hub>,
    context: &str,
    scripts: Vec<(String, String)>,
) -> Result<BTreeMap<String, String>> {
    if scripts.is_empty() {
        return Ok(BTreeMap::new());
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
        let mut results = BTreeMap::new();
        for (origin, script) in scripts {
            hub.call(&session, "Page.navigate", json!({"url": check_web_url(&origin)?.as_str()}))
                .await?;
            // HSTS may have led to another origin.
            let expression = format!("location.origin == {} ? {script} : undefined", json!(origin));
            let result: Value = hub
                .get(&session, "Runtime.evaluate", json!({"expression": expression}), "result")
                .await?;
            results.extend(result["value"].as_str().map(|value| (origin, value.to_owned())));
            let bytes: usize = results.values().map(String::len).sum();
            ensure!(bytes <= mib(MAX_MIB), "its local storage is over {MAX_MIB} MiB");
        }
        Ok(results)
    };
    let results = run.await;
    hub.route(|router| router.tell(ROOT, "Target.closeTarget", json!({"targetId": page})));
    results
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
