//! MCP over HTTP. The protocol has no sessions, so the URL names the sandbox.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use rmcp::service::RequestContext;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use rmcp::{ErrorData, RoleServer};
use sandboxd_client::Client;
use serde_json::json;
use tokio::net::TcpListener;

use super::{Caller, Sandboxes, Selection, Server, Settings};

const MAX_REQUEST_BYTES: usize = 32 << 20;
const MAX_NAME_BYTES: usize = 256;

pub async fn serve_http(
    client: Client,
    settings: Settings,
    address: SocketAddr,
    origins: Vec<String>,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let server = Server { sandboxes: Arc::new(Sandboxes::new(settings)), caller: None };
    // A page that rebinds its name to us is refused by its origin, and has no key either.
    let config = StreamableHttpServerConfig::default()
        .with_allowed_origins(origins)
        .enforce_origin_validation()
        .with_legacy_session_mode(false)
        // Clients limit the size of an event to less than an image may have.
        .with_json_response(true)
        .with_max_request_body_bytes(MAX_REQUEST_BYTES)
        .disable_allowed_hosts();
    let sessions = Arc::new(NeverSessionManager::default());
    let service = StreamableHttpService::new(move || Ok(server.clone()), sessions, config);
    let router = Router::new()
        .route_service("/mcp", service.clone())
        .route_service("/mcp/", service.clone())
        .route_service("/mcp/{name}", service)
        .route_layer(from_fn_with_state(client, admit));
    let listener =
        TcpListener::bind(address).await.with_context(|| format!("listening on {address}"))?;
    eprintln!("serving MCP at http://{}/mcp", listener.local_addr()?);
    tokio::select! {
        served = axum::serve(listener, router).into_future() => Ok(served?),
        () = stop => Ok(()),
    }
}

/// The daemon judges the key.
async fn admit(State(client): State<Client>, mut request: Request, next: Next) -> Response {
    let refuse = |why: &str| {
        let challenge = [(header::WWW_AUTHENTICATE, "Bearer")];
        (challenge, failure(StatusCode::UNAUTHORIZED, why)).into_response()
    };
    let given = request.headers().get(header::AUTHORIZATION).and_then(|it| it.to_str().ok());
    let Some((_, key)) = (given.and_then(|it| it.split_once(' ')))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
    else {
        return refuse("send the header `Authorization: Bearer <API key>`");
    };
    let client = client.with_key(key.trim());
    match client.check_key().await {
        Ok(()) => {}
        Err(error) if error.is(StatusCode::UNAUTHORIZED) => {
            return refuse(&error.to_string());
        }
        Err(error) => {
            return failure(StatusCode::BAD_GATEWAY, &format!("{:#}", anyhow::Error::from(error)));
        }
    }
    let name = request.uri().path().strip_prefix("/mcp/").filter(|name| !name.is_empty());
    let name = name.unwrap_or("default");
    if name.len() > MAX_NAME_BYTES {
        let message = format!("a name has at most {MAX_NAME_BYTES} bytes");
        return failure(StatusCode::BAD_REQUEST, &message);
    }
    let caller = Caller { client, selection: Selection::Named(name.into()) };
    request.extensions_mut().insert(caller);
    next.run(request).await
}

/// In JSON-RPC, since clients show no other body.
fn failure(status: StatusCode, message: &str) -> Response {
    let error = ErrorData::invalid_request(message.to_owned(), None);
    (status, Json(json!({"jsonrpc": "2.0", "id": null, "error": error}))).into_response()
}

pub(super) fn caller(context: &RequestContext<RoleServer>) -> Option<&Caller> {
    context.extensions.get::<Parts>()?.extensions.get()
}
