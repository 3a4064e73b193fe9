//! The HTTP API of a sandbox's browser endpoint, which mirrors that of Chromium's own debugging
//! port.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::extract::{Path, Request, State, WebSocketUpgrade};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use guest_protocol::BROWSER;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use sandboxd_api::{BrowserAction, BrowserView};
use serde_json::json;
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::io::InspectReader;

use super::session::SandboxSession;
use super::{socket, tool};
use crate::Caller;
use crate::router::{Params, ROOT, Raw, Target, raw};
use crate::settings::mib;

const HEAD_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_VIEWER_MESSAGE_BYTES: usize = 4096;
const BUFFER_BYTES: usize = 32 << 10;

/// One client's connection. It counts against the session's client limit for as long as any clone
/// lives.
#[derive(Clone)]
struct Connection {
    session: Arc<SandboxSession>,
    caller: Caller,
    inbox: Arc<socket::Inbox>,
    _permit: Arc<OwnedSemaphorePermit>,
}

type Refusal = (StatusCode, String);

pub async fn serve(
    session: Arc<SandboxSession>,
    caller: Caller,
    socket: OwnedFd,
    permit: OwnedSemaphorePermit,
) -> Result<()> {
    let inbox = Arc::new(socket::Inbox::new(session.clone()));
    let counter = inbox.clone();
    let stream =
        InspectReader::new(crate::wire::stream(socket)?, move |bytes| counter.add(bytes.len()));
    let connection = Connection { session, caller, inbox, _permit: permit.into() };
    let routes = Router::new()
        .route("/", get(browser))
        .route("/devtools/browser", get(browser))
        .route("/devtools/page/{id}", get(page))
        .route("/json/version", get(version))
        .route("/json/version/", get(version))
        .route("/json", get(list))
        .route("/json/", get(list))
        .route("/json/list", get(list))
        .route("/json/list/", get(list))
        .route("/action", post(act))
        .fallback((
            StatusCode::NOT_FOUND,
            "this endpoint has a WebSocket, /json/version and /json/list\n",
        ))
        .layer(middleware::from_fn_with_state(connection.clone(), refuse_pages))
        .with_state(connection);
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(BUFFER_BYTES);
    Ok(builder
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes))
        .with_upgrades()
        .await?)
}

/// Rejects requests from web pages. The endpoint inside the guest needs no token, so a page in a
/// browser that the guest runs itself must not be able to use it.
async fn refuse_pages(
    State(connection): State<Connection>,
    request: Request,
    next: Next,
) -> Response {
    let origin = request.headers().get(header::ORIGIN);
    if matches!(connection.caller, Caller::Guest)
        && origin.is_some_and(|origin| *origin != format!("http://{BROWSER}"))
    {
        return (StatusCode::FORBIDDEN, "web pages may not use this endpoint\n").into_response();
    }
    next.run(request).await
}

impl Connection {
    fn url(&self, path: &str) -> String {
        match &self.caller {
            Caller::Guest => format!("ws://{BROWSER}/devtools/{path}"),
            Caller::Outside(url) | Caller::Viewer(url) => format!("{url}/devtools/{path}"),
        }
    }

    fn accept(self, upgrade: WebSocketUpgrade, page: Option<Target>) -> Response {
        let is_viewer = matches!(self.caller, Caller::Viewer(_));
        let usual = mib(self.session.dispatcher.settings.max_message_mib);
        let most = if is_viewer { MAX_VIEWER_MESSAGE_BYTES } else { usual };
        let upgrade =
            upgrade.max_message_size(most).max_frame_size(most).read_buffer_size(BUFFER_BYTES);
        upgrade.on_upgrade(async move |socket| {
            if let Err(error) = socket::run(&self.inbox, socket, page, is_viewer).await {
                tracing::debug!("connecting a client: {error:#}");
            }
            drop(self);
        })
    }
}

async fn browser(State(connection): State<Connection>, upgrade: WebSocketUpgrade) -> Response {
    connection.accept(upgrade, None)
}

async fn page(
    State(connection): State<Connection>,
    Path(id): Path<String>,
    upgrade: WebSocketUpgrade,
) -> Result<Response, Refusal> {
    let SandboxSession { dispatcher, agent, .. } = &*connection.session;
    let page = dispatcher
        .route(|router| router.target(&id).filter(|_| router.owns_target(*agent, &id)).cloned());
    let page = page.ok_or((StatusCode::NOT_FOUND, "No such target id\n".into()))?;
    Ok(connection.accept(upgrade, Some(page)))
}

async fn version(State(connection): State<Connection>) -> Result<Json<Raw>, Refusal> {
    let version = connection
        .session
        .dispatcher
        .call(ROOT, "Browser.getVersion", json!({}))
        .await
        .map_err(failed)?;
    let text = |name| version.need::<String>(name).unwrap_or_default();
    Ok(Json(raw(json!({
        "Browser": text("product"),
        "Protocol-Version": text("protocolVersion"),
        "User-Agent": text("userAgent"),
        "V8-Version": text("jsVersion"),
        "webSocketDebuggerUrl": connection.url("browser"),
    }))))
}

async fn list(State(connection): State<Connection>) -> Result<Json<Vec<Params>>, Refusal> {
    let SandboxSession { dispatcher, agent, .. } = &*connection.session;
    // No event reports a changed title, so ask Chromium.
    let infos: Vec<Raw> = dispatcher
        .get(dispatcher.service_session(), "Target.getTargets", json!({}), "targetInfos")
        .await
        .map_err(failed)?;
    let own = infos.iter().filter_map(|info| Target::parse(info));
    let own = own.filter(|target| dispatcher.route(|router| router.owner(target)) == Some(*agent));
    let entry = |target: Target| {
        let mut entry = Params::default();
        let title = crate::router::parse::<Params>(&target.info)
            .and_then(|info| info.need::<Raw>("title").ok());
        entry.set("title", title);
        entry.set("description", "");
        entry.set("webSocketDebuggerUrl", connection.url(&format!("page/{}", target.id)));
        entry.set("id", target.id);
        entry.set("type", target.kind);
        entry.set("url", target.url);
        entry
    };
    Ok(Json(own.map(entry).collect()))
}

async fn act(
    State(connection): State<Connection>,
    Json(action): Json<BrowserAction>,
) -> Result<Json<BrowserView>, Refusal> {
    if let Caller::Viewer(_) = connection.caller {
        return Err((StatusCode::FORBIDDEN, "this URL is only for watching".into()));
    }
    let view = tool::act(&connection.session, &action).await;
    view.map(Json).map_err(|error| (StatusCode::CONFLICT, format!("{error:#}")))
}

fn failed(error: anyhow::Error) -> Refusal {
    (StatusCode::BAD_GATEWAY, format!("{error:#}\n"))
}
