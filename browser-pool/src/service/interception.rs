//! Answers the requests that the service intercepts in the whole browser.
//!
//! Every `file:` request is answered from the sandbox whose page made it, so that none reaches the
//! jail's own files. A sandbox's own HTTPS preview URL is fetched as plain HTTP, which its proxy
//! leads to the sandbox's port.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use data_encoding::BASE64;
use serde::Deserialize;
use serde_json::{Value, json};
use url::Url;

use super::Dispatcher;
use super::proxy::preview_port;
use super::sandbox::User;
use crate::router::{AgentId, ROOT, Raw, Router, Target, parse};

/// A file is sent to Chromium in one message, which limits its size.
const MAX_FILE_MIB: u32 = 64;
const KEPT_FRAMES: usize = 256;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Paused {
    request_id: String,
    #[serde(default)]
    frame_id: String,
    request: Request,
}

#[derive(Deserialize)]
struct Request {
    url: String,
}

pub async fn answer(dispatcher: Arc<Dispatcher>, event: Raw) {
    let Some(paused) = parse::<Paused>(&event) else {
        return;
    };
    let answered = match Url::parse(&paused.request.url) {
        Ok(url) if url.scheme() == "https" => pass_on(&dispatcher, &paused, url).await,
        _ => fulfill(&dispatcher, &paused).await,
    };
    if let Err(error) = answered {
        tracing::debug!("answering an intercepted request: {error:#}");
        let failure = json!({"requestId": paused.request_id, "errorReason": "Failed"});
        dispatcher.route(|router| router.tell(ROOT, "Fetch.failRequest", failure));
    }
}

async fn pass_on(dispatcher: &Arc<Dispatcher>, paused: &Paused, mut url: Url) -> Result<()> {
    let host = url.host_str().unwrap_or_default();
    let sandboxes = dispatcher.sandboxes.lock().clone();
    let named = sandboxes.iter().find(|(_, it)| preview_port(host, &it.preview_suffix).is_some());
    let mut request = json!({"requestId": paused.request_id});
    // The request of another sandbox, or of a context that has a proxy of its own, leaves the
    // host, and must stay encrypted.
    if let Some((&agent, _)) = named
        && let Some(context) = context_in(dispatcher, agent, &paused.frame_id).await
        && dispatcher.route(|router| router.is_direct(&context))
        && url.set_scheme("http").is_ok()
    {
        request["url"] = url.as_str().into();
    }
    dispatcher.call(ROOT, "Fetch.continueRequest", request).await.map(drop)
}

/// The context of a frame, if that is the agent's.
async fn context_in(dispatcher: &Arc<Dispatcher>, agent: AgentId, frame: &str) -> Option<String> {
    let is_own = |router: &Router, target: &Target| router.owner(target) == Some(agent);
    match dispatcher.route(|router| router.target(frame).map(|it| (is_own(router, it), it.clone())))
    {
        Some((is_own, target)) => is_own.then_some(target.context),
        None => search(dispatcher, frame, is_own).await,
    }
}

async fn fulfill(dispatcher: &Arc<Dispatcher>, paused: &Paused) -> Result<()> {
    let context = context_of(dispatcher, &paused.frame_id).await.context("its frame is gone")?;
    let sandbox = dispatcher.sandbox_of(&context).context("its sandbox is gone")?;
    let path =
        Url::parse(&paused.request.url)?.to_file_path().map_err(|()| anyhow!("it names a host"))?;
    let _guard = sandbox.file_urls.acquire().await?;
    let content = sandbox
        .read(path.to_str().context("it is not UTF-8")?, User::Default, MAX_FILE_MIB)
        .await?;
    let body = BASE64.encode(&content.context("there is no such file")?);
    // With no type, Chromium goes by the content.
    let kind = mime_guess::from_path(&path).first_raw();
    let headers: Vec<Value> =
        kind.iter().map(|kind| json!({"name": "content-type", "value": kind})).collect();
    let response = json!({
        "requestId": paused.request_id,
        "responseCode": 200,
        "responseHeaders": headers,
        "body": body,
    });
    dispatcher.call(ROOT, "Fetch.fulfillRequest", response).await.map(drop)
}

/// Finds a frame's context. A frame that is not a target must be in a `file:` page, because no
/// other page may embed a file.
async fn context_of(dispatcher: &Arc<Dispatcher>, frame: &str) -> Option<String> {
    if let Some(context) =
        dispatcher.route(|router| router.target(frame).map(|target| target.context.clone()))
    {
        return Some(context);
    }
    let mut known = dispatcher.file_frames.lock().await;
    if let Some((_, context)) = known.iter().find(|(id, _)| id == frame) {
        return context.clone();
    }
    let context = search(dispatcher, frame, |_, page| page.url.starts_with("file:")).await;
    known.push_front((frame.to_owned(), context.clone()));
    known.truncate(KEPT_FRAMES);
    context
}

/// Looks for a frame in the pages that pass `test`, and returns its context.
async fn search(
    dispatcher: &Arc<Dispatcher>,
    frame: &str,
    test: impl Fn(&Router, &Target) -> bool,
) -> Option<String> {
    let pages: Vec<_> = dispatcher
        .route(|router| router.pages().filter(|page| test(router, page)).cloned().collect());
    for page in pages {
        let Ok(session) = dispatcher.attach_to(dispatcher.service_session(), &page.id).await else {
            continue;
        };
        // The browser's own process answers this, so a busy page doesn't hold it up.
        let key = dispatcher
            .call(&session, "Storage.getStorageKeyForFrame", json!({"frameId": frame}))
            .await;
        dispatcher.detach(dispatcher.service_session(), &session);
        if key.is_ok() {
            return Some(page.context);
        }
    }
    None
}
