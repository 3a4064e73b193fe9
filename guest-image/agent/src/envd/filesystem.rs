//! The handlers of the `filesystem.Filesystem` service.

use std::fs;
use std::io::ErrorKind;
use std::sync::Arc;

use axum::routing::post;
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use walkdir::WalkDir;

use super::request::{Call, ServerStream, Unary};
use super::response::{Events, StreamError};
use crate::agent::Agent;
use crate::connect::{Empty, frame};
use crate::error::{Code, Error, blocking};
use crate::files::entry::{Entry, require_directory, unreadable};
use crate::files::moving;
use crate::files::watch::{Watch, WatchRequest};
use crate::files::writer::NewDirectories;
use crate::users::{Names, User};

/// Limits a listing, which is one message and must fit in the memory reserved for the agent.
const MAX_LISTED: usize = 50_000;

pub fn routes() -> Router<Arc<Agent>> {
    Router::new()
        .route("/filesystem.Filesystem/Stat", post(stat))
        .route("/filesystem.Filesystem/ListDir", post(list_dir))
        .route("/filesystem.Filesystem/MakeDir", post(make_dir))
        .route("/filesystem.Filesystem/Move", post(rename))
        .route("/filesystem.Filesystem/Remove", post(remove))
        .route("/filesystem.Filesystem/WatchDir", post(watch_dir))
        .route("/filesystem.Filesystem/CreateWatcher", post(create_watcher))
        .route("/filesystem.Filesystem/GetWatcherEvents", post(get_watcher_events))
        .route("/filesystem.Filesystem/RemoveWatcher", post(remove_watcher))
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PathRequest {
    path: String,
    depth: usize,
}

#[derive(Deserialize)]
struct MoveRequest {
    source: String,
    destination: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct WatcherId {
    #[serde(alias = "watcher_id")]
    watcher_id: String,
}

#[derive(Serialize)]
struct One {
    entry: Entry,
}

#[derive(Serialize)]
struct Many {
    entries: Vec<Entry>,
}

type Reply<T> = Result<Json<T>, Error>;

async fn as_user<T: Send + 'static>(
    call: Call,
    work: impl FnOnce(User) -> Result<T, Error> + Send + 'static,
) -> Reply<T> {
    blocking(move || work(call.user()?)).await.map(Json)
}

fn describe(path: &std::path::Path) -> Result<One, Error> {
    Entry::of(path, &Names::load()).map(|entry| One { entry })
}

async fn stat(Unary(call, request): Unary<PathRequest>) -> Reply<One> {
    as_user(call, move |user| describe(&user.resolve(&request.path))).await
}

async fn list_dir(Unary(call, request): Unary<PathRequest>) -> Reply<Many> {
    as_user(call, move |user| {
        let root = user.resolve(&request.path);
        require_directory(&root)?;
        let (names, mut entries) = (Names::load(), Vec::new());
        let walk = WalkDir::new(&root).min_depth(1).max_depth(request.depth.max(1));
        // What vanishes during the walk is left out.
        for found in walk.sort_by_file_name().into_iter().flatten() {
            if entries.len() == MAX_LISTED {
                let message =
                    format!("'{}' has over {MAX_LISTED} entries at this depth", root.display());
                return Err(Error::invalid(message));
            }
            entries.extend(Entry::of(found.path(), &names).ok());
        }
        Ok(Many { entries })
    })
    .await
}

async fn make_dir(Unary(call, request): Unary<PathRequest>) -> Reply<One> {
    as_user(call, move |user| {
        let path = user.resolve(&request.path);
        if path.is_dir() {
            let message = format!("directory '{}' already exists", path.display());
            return Err(Error::new(Code::AlreadyExists, message));
        }
        NewDirectories::create(&path, &user)?.keep();
        describe(&path)
    })
    .await
}

async fn rename(Unary(call, request): Unary<MoveRequest>) -> Reply<One> {
    as_user(call, move |user| {
        let (from, to) = (user.resolve(&request.source), user.resolve(&request.destination));
        fs::symlink_metadata(&from).map_err(|error| unreadable(&from, error))?;
        let parents = NewDirectories::above(&to, &user)?;
        moving::rename(&from, &to).map_err(|error| {
            Error::io(format!("moving '{}' to '{}'", from.display(), to.display()), error)
        })?;
        parents.keep();
        describe(&to)
    })
    .await
}

async fn remove(Unary(call, request): Unary<PathRequest>) -> Reply<Empty> {
    as_user(call, move |user| {
        // An empty path, as from an unset variable, must not remove the working folder.
        if request.path.is_empty() {
            return Err(Error::invalid("the path to remove is empty"));
        }
        let path = user.resolve(&request.path);
        match moving::remove(&path) {
            Err(error)
                if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                Err(Error::io(format!("removing '{}'", path.display()), error))
            }
            _ => Ok(Empty {}),
        }
    })
    .await
}

async fn open_watch(call: &Call, request: WatchRequest) -> Result<Arc<Watch>, Error> {
    let opened = as_user(call.clone(), move |user| Watch::open(&user, &request)).await?;
    Ok(Arc::new(opened.0))
}

async fn watch_dir(
    ServerStream(call, request): ServerStream<WatchRequest>,
) -> Result<Events, StreamError> {
    let watch = open_watch(&call, request).await?;
    let batches = stream::unfold(watch, |watch| async {
        watch.changed().await;
        let frames = match watch.take().await {
            Ok(events) => events
                .iter()
                .map(|event| Ok(frame::message(&json!({"filesystem": event}))))
                .collect(),
            Err(error) => vec![Err(error)],
        };
        Some((stream::iter(frames), watch))
    });
    let start = stream::iter([Ok(frame::message(&json!({"start": {}})))]);
    Ok(Events::new(call, &json!({"keepalive": {}}), start.chain(batches.flatten())))
}

async fn create_watcher(Unary(call, request): Unary<WatchRequest>) -> Reply<WatcherId> {
    let watcher_id = call.agent.watchers.add(open_watch(&call, request).await?);
    Ok(Json(WatcherId { watcher_id }))
}

async fn get_watcher_events(Unary(call, request): Unary<WatcherId>) -> Reply<Value> {
    let events = call.agent.watchers.get(&request.watcher_id)?.take().await?;
    Ok(Json(json!({"events": events})))
}

async fn remove_watcher(Unary(call, request): Unary<WatcherId>) -> Reply<Empty> {
    call.agent.watchers.remove(&request.watcher_id)?;
    Ok(Json(Empty {}))
}
