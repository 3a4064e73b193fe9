//! What follows a sandbox from one browser to the next: cookies, local storage and open tabs.
//!
//! The state is a file on the guest's own disk, so every kind of snapshot includes it. The guest
//! may write anything there, but that lets it do only what a client could do anyway.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::TaskTracker;

use super::sandbox::User;
use super::session::SandboxSession;
use super::{Dispatcher, local_storage, tab_state};
use crate::router::{
    ContextView, MAX_CONTEXTS, MAX_ORIGINS, Params, ROOT, Raw, Target, check_json_limits,
    check_page_url,
};
use crate::settings::mib;

const PATH: &str = "/var/lib/sandboxd/browser.json";
const FORMAT: u32 = 1;
const MAX_MIB: u32 = 64;
/// The limit on calls to restore one list of cookies, whole or in parts.
const MAX_COOKIE_CALLS: usize = 1000;
/// How long the first client waits for the tabs to show their pages.
const LOAD_TIMEOUT: Duration = Duration::from_secs(10);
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
    local_storage: local_storage::LocalStorage,
    urls: Vec<String>,
    /// For each URL, what else its tab has, or an empty text.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tabs: Vec<String>,
}

/// If not all local storage can be saved, the rest of the state is, and this still fails.
pub async fn save(session: &SandboxSession) -> Result<()> {
    let (dispatcher, began) = (&session.dispatcher, Instant::now());
    let save = async {
        let mut views = dispatcher.route(|router| router.lasting_contexts(session.agent));
        views.iter_mut().for_each(|view| view.pages.retain(|page| !page.url.starts_with("blob:")));
        let (mut contexts, mut room, mut outcome) =
            (Vec::new(), mib(local_storage::MAX_MIB), Ok(()));
        let read_contexts = async {
            for ContextView { id, proxy, origins, pages } in &views {
                let cookies = dispatcher
                    .get(ROOT, "Storage.getCookies", json!({"browserContextId": id}), "cookies")
                    .await?;
                let (local_storage, read) =
                    local_storage::read(dispatcher, id, origins.clone(), began, &mut room).await;
                outcome = std::mem::replace(&mut outcome, Ok(())).and(read);
                let (proxy, urls) =
                    (proxy.clone(), pages.iter().map(|it| it.url.clone()).collect());
                contexts.push(Context { proxy, cookies, local_storage, urls, tabs: Vec::new() });
            }
            anyhow::Ok(())
        };
        let (read, mut tabs) = tokio::join!(read_contexts, read_tabs(dispatcher, &views));
        read?;
        for context in &mut contexts {
            context.tabs = tabs.drain(..context.urls.len()).collect();
        }
        let json = serde_json::to_vec(&State { format: FORMAT, contexts })?;
        ensure!(json.len() <= mib(MAX_MIB), "it is over {MAX_MIB} MiB");
        session.sandbox.write(PATH, User::Root, json.into()).await?;
        outcome
    };
    save.await.context("saving the browser's state")
}

/// The state of each of the contexts' pages, as far as there is room for it.
async fn read_tabs(dispatcher: &Arc<Dispatcher>, contexts: &[ContextView]) -> Vec<String> {
    let room = AtomicUsize::new(mib(tab_state::MAX_MIB));
    let read = async |page: &Target| {
        let state = match page.url.as_str() {
            "" | BLANK => String::new(),
            _ => tab_state::read(dispatcher, &page.id).await,
        };
        let taken = room.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(state.len()));
        if taken.is_ok() { state } else { String::new() }
    };
    let reads: Vec<_> = contexts.iter().flat_map(|it| &it.pages).map(read).collect();
    join_all(reads).await
}

/// A sandbox that has no state gets one blank tab.
pub async fn restore(session: &SandboxSession) -> Result<()> {
    let (dispatcher, unreadable) = (&session.dispatcher, || {
        format!(
            "reading the browser's state from {PATH} in the sandbox; without that file, the \
             browser starts empty"
        )
    });
    let bytes = session.sandbox.read(PATH, User::Root, MAX_MIB).await.with_context(unreadable)?;
    let mut contexts =
        bytes.map_or(Ok(Vec::new()), |bytes| parse(&bytes)).with_context(unreadable)?;
    if contexts.is_empty() {
        contexts.push(Context::default());
    }
    if contexts[0].urls.is_empty() {
        contexts[0].urls.push(BLANK.into());
    }
    let (mut loading, restoring) = (Vec::new(), TaskTracker::new());
    let mut tabs_left = dispatcher.settings.max_tabs as usize;
    for Context { proxy, cookies, local_storage, urls, tabs } in contexts {
        let proxy = session.proxies.get(proxy)?;
        let id: String = dispatcher
            .call_with(|router| router.call_new_context(session.agent, proxy))
            .await?
            .need("browserContextId")?;
        set_cookies(dispatcher, &id, &cookies).await;
        local_storage::write(dispatcher, &id, local_storage).await.with_context(unreadable)?;
        let tabs = urls.iter().zip(tabs.into_iter().chain(std::iter::repeat(String::new())));
        let tabs = tabs.filter_map(|(url, state)| Some((check_page_url(url).ok()?, state)));
        for (url, state) in Vec::from_iter(tabs.take(tabs_left)) {
            let first = if state.is_empty() { url.as_str() } else { BLANK };
            let tab = json!({"url": first, "browserContextId": id});
            let page: String = dispatcher.get(ROOT, "Target.createTarget", tab, "targetId").await?;
            tabs_left -= 1;
            if state.is_empty() {
                loading.extend((url.as_str() != BLANK).then_some(page));
                continue;
            }
            let dispatcher = dispatcher.clone();
            let restore =
                async move { tab_state::restore(&dispatcher, &page, url.as_str(), &state).await };
            session.sandbox.spawn_scoped(restoring.track_future(restore));
        }
    }
    // A page has no URL until its first document is there.
    let is_loading = |page: &String| {
        dispatcher.route(|router| router.target(page).is_some_and(|page| page.url.is_empty()))
    };
    restoring.close();
    let loaded = async {
        restoring.wait().await;
        while loading.iter().any(is_loading) {
            sleep(POLL_INTERVAL).await;
        }
    };
    let _ = timeout(LOAD_TIMEOUT, loaded).await;
    Ok(())
}

fn parse(bytes: &[u8]) -> Result<Vec<Context>> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u32,
    }
    check_json_limits(std::str::from_utf8(bytes)?).map_err(anyhow::Error::msg)?;
    let Versioned { format } = serde_json::from_slice(bytes)?;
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

/// Restores cookies. One cookie that Chromium rejects, such as an expired one, fails the whole
/// call, so a failed batch is split in half and retried.
async fn set_cookies(dispatcher: &Arc<Dispatcher>, context: &str, cookies: &[Raw]) {
    let mut batches = vec![cookies];
    for _ in 0..MAX_COOKIE_CALLS {
        let Some(batch) = batches.pop() else { break };
        let mut params = Params::default();
        params.set("cookies", batch);
        params.set("browserContextId", context);
        if !batch.is_empty()
            && dispatcher.call(ROOT, "Storage.setCookies", params).await.is_err()
            && batch.len() > 1
        {
            batches.extend(batch.chunks(batch.len().div_ceil(2)));
        }
    }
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
