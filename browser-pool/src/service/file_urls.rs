//! Answers every `file:` request in the browser from the sandbox whose page made it, so that none
//! reaches the jail's own files.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use data_encoding::BASE64;
use serde::Deserialize;
use serde_json::{Value, json};
use url::Url;

use super::Dispatcher;
use super::sandbox::User;
use crate::router::{ROOT, Raw, parse};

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
    if let Err(error) = fulfill(&dispatcher, &paused).await {
        tracing::debug!("answering a file: URL: {error:#}");
        let failure = json!({"requestId": paused.request_id, "errorReason": "Failed"});
        dispatcher.route(|router| router.tell(ROOT, "Fetch.failRequest", failure));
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
    let context = search(dispatcher, frame).await;
    known.push_front((frame.to_owned(), context.clone()));
    known.truncate(KEPT_FRAMES);
    context
}

async fn search(dispatcher: &Arc<Dispatcher>, frame: &str) -> Option<String> {
    let pages: Vec<_> = dispatcher.route(|router| {
        router.pages().filter(|page| page.url.starts_with("file:")).cloned().collect()
    });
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
