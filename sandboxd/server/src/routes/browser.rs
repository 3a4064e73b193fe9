//! A sandbox's browser, from outside: the call that gives its URL, and the endpoint at that URL.

use std::marker::PhantomData;

use anyhow::Context;
use axum::Json;
use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, Response, StatusCode, Version, header};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use sandboxd_api::{API_KEY_HEADER, BrowserAction, BrowserEndpoint, BrowserView, OpenBrowser};
use sandboxd_machine::BrowserCaller;
use sandboxd_store::SandboxRecord;
use serde::Deserialize;
use tokio::net::UnixStream;

use crate::error::{ApiError, refuse_unknown};
use crate::extract::{Caller, Id, Object, Origin, Owned, Shared};
use crate::limits::Ticket;
use crate::proxy::splice;
use crate::reply::{Relayed, Result};

const CLOSE_GRACE: std::time::Duration = std::time::Duration::from_secs(10);
const MAX_REFUSAL_BYTES: usize = 4096;
/// All that the daemon takes from the service's answer.
const HEADERS: [header::HeaderName; 4] =
    [header::CONNECTION, header::CONTENT_TYPE, header::SEC_WEBSOCKET_ACCEPT, header::UPGRADE];

#[derive(Clone, Copy)]
enum Access {
    Control,
    Watch,
}

#[derive(Deserialize)]
pub struct Endpoint {
    id: String,
    token: String,
}

pub async fn open(
    caller: Caller,
    Owned(sandbox): Owned,
    Origin(origin): Origin,
    Object(body): Object<OpenBrowser>,
) -> Result<Json<BrowserEndpoint>> {
    refuse_unknown(&body.unknown, "")?;
    // This comes first, so that it works even if the sandbox is paused or no browser has room.
    if body.revoke == Some(true) {
        sandbox.edit_spec(|spec| spec.browser_revocations += 1).await?;
    }
    let was_own = sandbox.record().spec.own_browser;
    let is_changed = body.dedicated == Some(!was_own);
    if body.revoke == Some(true) && !is_changed {
        return Ok(Json(endpoint(&caller, &origin, &sandbox.record())));
    }
    let guest = sandbox.reach().await?;
    if is_changed {
        sandbox.edit_spec(move |spec| spec.own_browser = !was_own).await?;
    }
    if let Err(error) = guest.browser.open().await {
        if is_changed {
            sandbox.edit_spec(move |spec| spec.own_browser = was_own).await?;
        }
        return Err(error.into());
    }
    Ok(Json(endpoint(&caller, &origin, &sandbox.record())))
}

fn endpoint(caller: &Caller, origin: &str, record: &SandboxRecord) -> BrowserEndpoint {
    let [control, watch] = [Access::Control, Access::Watch]
        .map(|access| url(origin, &record.id, &caller.key.token(&secret(record, access))));
    BrowserEndpoint {
        cdp_url: websocket(&control),
        http_url: control,
        watch_url: websocket(&watch),
        dedicated: record.spec.own_browser,
    }
}

pub async fn act(
    Owned(sandbox): Owned,
    Object(action): Object<BrowserAction>,
) -> Result<Relayed<Json<BrowserView>>> {
    let guest = sandbox.reach().await?;
    let socket = guest.browser.connect(BrowserCaller::Outside(String::new())).await?;
    let body = Body::from(serde_json::to_vec(&action).context("encoding the action")?);
    let request =
        Request::post("/action").header(header::CONTENT_TYPE, "application/json").body(body);
    Ok(relayed(exchange(socket, request.context("making the request")?).await?))
}

/// Passes a request on to the browser's service. `T` only describes the answer, for OpenAPI.
pub async fn forward<T>(
    app: Shared,
    Id(Endpoint { id, token }): Id<Endpoint>,
    Origin(origin): Origin,
    mut request: Request,
) -> Result<Relayed<T>> {
    let missing = || {
        ApiError::new(
            StatusCode::NOT_FOUND,
            "this URL leads to no browser: it is wrong or revoked, or its sandbox has ended",
        )
    };
    let sandbox = app.scheduler.find(&id).await?.ok_or_else(missing)?;
    let (record, keys) = (sandbox.record(), &app.keys);
    let check =
        async |access| keys.check(&record.team, &secret(&record, access), token.as_bytes()).await;
    let own_url = websocket(&url(&origin, &id, &token));
    let (grant, caller) = match check(Access::Control).await {
        Some(grant) => (Some(grant), BrowserCaller::Outside(own_url)),
        None => (check(Access::Watch).await, BrowserCaller::Viewer(own_url)),
    };
    let active = keys.find(|table| table.admit(&record.team));
    let grant = grant.ok_or_else(missing)?.and(active.await.ok_or_else(ApiError::suspended)?);
    let guest = sandbox.reach().await?;
    let socket = guest.browser.connect(caller).await?;

    let (ticket, client) = (Ticket::of(request.extensions()), hyper::upgrade::on(&mut request));
    let rest = request.uri().path().splitn(8, '/').nth(7).unwrap_or_default();
    *request.uri_mut() = format!("/{rest}").parse().context("shortening the path")?;
    *request.version_mut() = Version::HTTP_11;
    request.headers_mut().remove(API_KEY_HEADER);
    let mut response = exchange(socket, request).await?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let service = hyper::upgrade::on(&mut response);
        // The service hangs up by itself when the sandbox ends, and says why.
        tokio::spawn(splice(ticket, client, service, async move {
            let ended = async {
                guest.ended().await;
                tokio::time::sleep(CLOSE_GRACE).await;
            };
            tokio::select! {
                () = ended => {}
                () = grant.ended() => {}
                () = guest.browser.revoked(record.spec.browser_revocations) => {}
            }
        }));
    }
    Ok(relayed(response))
}

async fn exchange(socket: UnixStream, request: Request) -> Result<Response<Incoming>> {
    let exchange = async {
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;
        tokio::spawn(connection.with_upgrades());
        sender.send_request(request).await
    };
    let silent = |error| {
        ApiError::new(StatusCode::BAD_GATEWAY, format!("the browser gave no answer: {error}"))
    };
    let response = exchange.await.map_err(silent)?;
    if response.status().as_u16() < 400 {
        return Ok(response);
    }
    let (status, body) = (response.status(), Body::new(response.into_body()));
    let why = axum::body::to_bytes(body, MAX_REFUSAL_BYTES).await.unwrap_or_default();
    let why = match (status, String::from_utf8_lossy(&why)) {
        (StatusCode::CONFLICT, why) => why.into_owned(),
        (_, why) => format!("the browser refused: {status}. {why}"),
    };
    Err(ApiError::new(status, why.trim_end()))
}

fn relayed<T>(mut response: Response<Incoming>) -> Relayed<T> {
    let kept = HEADERS
        .into_iter()
        .filter_map(|name| Some((name.clone(), response.headers().get(name)?.clone())));
    let mut headers: HeaderMap = kept.collect();
    headers.insert(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    *response.headers_mut() = headers;
    Relayed(response.map(Body::new), PhantomData)
}

/// What the token in a browser's URL stands for. It gives away nothing: whoever has the secret that
/// it is made from can run commands in the sandbox, and so use the browser from inside.
fn secret(record: &SandboxRecord, access: Access) -> String {
    let mut secrets =
        format!("{} {}", record.id, record.access_token.as_deref().unwrap_or_default());
    if let count @ 1.. = record.spec.browser_revocations {
        secrets += &format!(" {count}");
    }
    let purpose = match access {
        Access::Control => "sandboxd browser token",
        Access::Watch => "sandboxd browser token for watching",
    };
    blake3::Hash::from(blake3::derive_key(purpose, secrets.as_bytes())).to_hex()[..32].to_owned()
}

fn url(origin: &str, id: &str, token: &str) -> String {
    format!("{origin}/sandboxd/v1/sandboxes/{id}/browser/{token}")
}

fn websocket(url: &str) -> String {
    url.replacen("http", "ws", 1)
}
