//! Moves each download into its sandbox, and only then reports it as complete.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, bail};
use sandboxd_jail::browser;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::mpsc::UnboundedReceiver;

use super::Dispatcher;
use super::sandbox::{Sandbox, User};
use crate::router::{ROOT, Raw, parse};
use crate::settings::mib;

/// The destination for a client that has set no download path.
const FOLDER: &str = "~/Downloads";
const MIN_COST: u64 = 256 << 10;
const MAX_NAME_ATTEMPTS: usize = 100;

pub enum Event {
    Begins(Raw),
    Progress(Raw),
    ContextGone(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Beginning {
    guid: String,
    frame_id: String,
    url: String,
    suggested_filename: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Progress {
    guid: String,
    total_bytes: u64,
    received_bytes: u64,
    state: String,
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    file_path: Option<String>,
}

struct Download {
    beginning: Beginning,
    /// The download's first event, held back until its context is known.
    unannounced: Option<Raw>,
    context: Option<String>,
    bytes: u64,
}

pub async fn follow(dispatcher: Arc<Dispatcher>, mut events: UnboundedReceiver<Event>) {
    let mut downloads = HashMap::new();
    while let Some(event) = events.recv().await {
        match event {
            Event::Begins(event) => {
                if let Some(beginning) = parse::<Beginning>(&event) {
                    let mut download =
                        Download { beginning, unannounced: Some(event), context: None, bytes: 0 };
                    download.find_context(&dispatcher);
                    downloads.insert(download.beginning.guid.clone(), download);
                }
            }
            Event::ContextGone(id) => {
                downloads
                    .retain(|_, download: &mut Download| download.context.as_ref() != Some(&id));
                // The folder exists only if the context has downloaded something.
                let _ = tokio::fs::remove_dir_all(Path::new(browser::FILES).join(id)).await;
            }
            Event::Progress(event) => {
                parse(&event).into_iter().for_each(|it| advance(&dispatcher, &mut downloads, it))
            }
        }
    }
}

fn advance(
    dispatcher: &Arc<Dispatcher>,
    downloads: &mut HashMap<String, Download>,
    mut progress: Progress,
) {
    let Some(mut download) = downloads.remove(&progress.guid) else {
        return;
    };
    download.bytes = progress.total_bytes.max(progress.received_bytes);
    let Some(context) = download.find_context(dispatcher) else {
        downloads.extend((progress.state == "inProgress").then_some((progress.guid, download)));
        return;
    };
    let mut sandbox = dispatcher.sandbox_of(&context);
    // Chromium reads such a file directly from the jail's file system, without asking us, so it
    // must not be delivered.
    if download.beginning.url.starts_with("file:") {
        (sandbox, progress.total_bytes, progress.received_bytes) = (None, 0, 0);
    }
    let owner = |context: &str| dispatcher.route(|router| router.agent_of_context(context));
    let others = downloads
        .values()
        .filter(|other| other.context.as_deref().map(owner) == Some(owner(&context)));
    let bytes = others.fold(download.bytes, |sum, other| sum.saturating_add(other.bytes));
    let most = mib(dispatcher.settings.max_transfer_mib) as u64;
    let sandbox = sandbox.filter(|it| bytes.saturating_add(it.arriving.load(Relaxed)) <= most);
    let fits = sandbox.is_some();
    if progress.state == "completed" {
        if let Some(sandbox) = &sandbox {
            sandbox.arriving.fetch_add(cost(&progress), Relaxed);
        }
        tokio::spawn(finish(dispatcher.clone(), sandbox, context, download.beginning, progress));
        return;
    }
    dispatcher
        .route(|router| router.announce_download(&context, "Browser.downloadProgress", &progress));
    if progress.state == "inProgress" {
        if !fits {
            let cancel = json!({"guid": progress.guid, "browserContextId": context});
            dispatcher.route(|router| router.tell(ROOT, "Browser.cancelDownload", cancel));
        }
        downloads.insert(progress.guid, download);
    }
}

impl Download {
    /// Finds the download's context. Its events name only a frame. If that frame is not a target,
    /// the context is found by the folder that holds the file.
    fn find_context(&mut self, dispatcher: &Arc<Dispatcher>) -> Option<String> {
        if self.context.is_none() {
            let Beginning { guid, frame_id, .. } = &self.beginning;
            let holds = |context: &&String| {
                let file = file(context, guid);
                file.with_extension("crdownload").exists() || file.exists()
            };
            self.context = dispatcher.route(|router| {
                router
                    .target(frame_id)
                    .map(|frame| &frame.context)
                    .or_else(|| router.context_ids().find(holds))
                    .cloned()
            });
        }
        let context = self.context.clone()?;
        if let Some(event) = self.unannounced.take() {
            dispatcher.route(|router| {
                router.announce_download(&context, "Browser.downloadWillBegin", event)
            });
        }
        Some(context)
    }
}

fn file(context: &str, guid: &str) -> PathBuf {
    Path::new(browser::FILES).join(context).join(guid)
}

async fn finish(
    dispatcher: Arc<Dispatcher>,
    sandbox: Option<Arc<Sandbox>>,
    context: String,
    beginning: Beginning,
    mut progress: Progress,
) {
    let file = file(&context, &beginning.guid);
    if let Some(sandbox) = sandbox {
        let deliver = async {
            let path = match dispatcher.route(|router| router.saving(&context)) {
                Some(saving) if saving.is_named_by_guid => {
                    format!("{}/{}", saving.folder, beginning.guid)
                }
                Some(saving) => format!("{}/{}", saving.folder, name(&beginning)),
                None => unused_path(&sandbox, name(&beginning)).await?,
            };
            sandbox.copy_in(&file, &path).await
        };
        let failed = |error: &anyhow::Error| {
            tracing::info!(id = sandbox.id(), "a download is lost: {error:#}")
        };
        progress.file_path = deliver.await.inspect_err(failed).ok();
        sandbox.arriving.fetch_sub(cost(&progress), Relaxed);
    }
    if progress.file_path.is_none() {
        progress.state = "canceled".into();
    }
    // The file may already have been removed with its context.
    let _ = tokio::fs::remove_file(file).await;
    dispatcher
        .route(|router| router.announce_download(&context, "Browser.downloadProgress", progress));
}

/// The bytes that a download counts against the limit. Even an empty file counts, so that the
/// number of files is limited too.
fn cost(progress: &Progress) -> u64 {
    progress.received_bytes.max(MIN_COST)
}

fn name(beginning: &Beginning) -> &str {
    Path::new(&beginning.suggested_filename)
        .file_name()
        .and_then(|name| name.to_str())
        .unwrap_or("download")
}

/// Numbers a name that is taken, as desktop browsers do.
async fn unused_path(sandbox: &Sandbox, name: &str) -> Result<String> {
    let (stem, extension) = name.split_at(name.rfind('.').unwrap_or(name.len()));
    let numbered = (1..MAX_NAME_ATTEMPTS).map(|number| format!("{stem} ({number}){extension}"));
    for name in [name.to_owned()].into_iter().chain(numbered) {
        let path = format!("{FOLDER}/{name}");
        if sandbox.open(&path, User::Default).await?.is_none() {
            return Ok(path);
        }
    }
    bail!("{FOLDER} has {MAX_NAME_ATTEMPTS} files of its name")
}
