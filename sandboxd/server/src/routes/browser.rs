//! A sandbox's browser, from outside: the call that gives its URL, and the endpoint at that URL.

use std::marker::PhantomData;

use anyhow::Context;
use axum::Json;
use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, StatusCode, Version, header};
use hyper_util::rt::TokioIo;
use sandboxd_api::{API_KEY_HEADER, BrowserEndpoint, OpenBrowser};
use sandboxd_store::SandboxRecord;
use serde::Deserialize;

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
    let (guest, was_own) = (sandbox.reach().await?, sandbox.record().spec.own_browser);
    let is_changed = body.dedicated == Some(!was_own);
    if is_changed {
        sandbox.edit_spec(move |spec| spec.own_browser = !was_own).await?;
    }
    if let Err(error) = guest.browser.open().await {
        if is_changed {
            sandbox.edit_spec(move |spec| spec.own_browser = was_own).await?;
        }
        return Err(error.into());
    }
    let record = sandbox.record();
    let url = url(&origin, &record.id, &caller.key.token(&secret(&record)));
    Ok(Json(BrowserEndpoint {
        cdp_url: websocket(&url),
        http_url: url,
        dedicated: record.spec.own_browser,
    }))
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
            "this URL leads to no browser: it is wrong, or its sandbox has ended",
        )
    };
    let sandbox = app.scheduler.find(&id).await?.ok_or_else(missing)?;
    let (record, keys) = (sandbox.record(), &app.keys);
    let grant = keys.check(&record.team, &secret(&record), token.as_bytes()).await;
    let active = keys.find(|table| table.admit(&record.team));
    let grant = grant.ok_or_else(missing)?.and(active.await.ok_or_else(ApiError::suspended)?);
    let guest = sandbox.reach().await?;
    let socket = guest.browser.connect(websocket(&url(&origin, &id, &token))).await?;

    let (ticket, client) = (Ticket::of(request.extensions()), hyper::upgrade::on(&mut request));
    let rest = request.uri().path().splitn(8, '/').nth(7).unwrap_or_default();
    *request.uri_mut() = format!("/{rest}").parse().context("shortening the path")?;
    *request.version_mut() = Version::HTTP_11;
    request.headers_mut().remove(API_KEY_HEADER);
    let exchange = async {
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;
        tokio::spawn(connection.with_upgrades());
        sender.send_request(request).await
    };
    let silent = |error| {
        ApiError::new(StatusCode::BAD_GATEWAY, format!("the browser gave no answer: {error}"))
    };
    let mut response = exchange.await.map_err(silent)?;
    if response.status().as_u16() >= 400 {
        let (status, body) = (response.status(), Body::new(response.into_body()));
        let why = axum::body::to_bytes(body, MAX_REFUSAL_BYTES).await.unwrap_or_default();
        let why = format!("the browser refused: {status}. {}", String::from_utf8_lossy(&why));
        return Err(ApiError::new(status, why.trim_end()));
    }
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
            }
        }));
    }
    let kept = HEADERS
        .into_iter()
        .filter_map(|name| Some((name.clone(), response.headers().get(name)?.clone())));
    let mut headers: HeaderMap = kept.collect();
    headers.insert(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    *response.headers_mut() = headers;
    Ok(Relayed(response.map(Body::new), PhantomData))
}

/// What the token in a browser's URL stands for. It gives away nothing: whoever has the secret that
/// it is made from can run commands in the sandbox, and so use the browser from inside.
fn secret(record: &SandboxRecord) -> String {
    let secrets = format!("{} {}", record.id, record.access_token.as_deref().unwrap_or_default());
    blake3::Hash::from(blake3::derive_key("sandboxd browser token", secrets.as_bytes())).to_hex()
        [..32]
        .to_owned()
}

fn url(origin: &str, id: &str, token: &str) -> String {
    format!("{origin}/sandboxd/v1/sandboxes/{id}/browser/{token}")
}

fn websocket(url: &str) -> String {
    url.replacen("http", "ws", 1)
}
