//! Carries requests to envd and to any other port of a sandbox, with streams and WebSockets.
//!
//! E2B's clients choose their exception by the words of a 502, so those are kept as they are.

mod headers;
mod signed;
mod streams;
mod target;

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Query, Request};
use axum::http::{HeaderMap, StatusCode, Uri, Version, header};
use axum::response::{IntoResponse, Response};
use guest_protocol::{ENVD_PORT, TOKEN_HEADER, frame, secrets_match};
use http_body_util::BodyExt;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use sandboxd_api::TRAFFIC_TOKEN_HEADER;
use sandboxd_common::Error;
use sandboxd_machine::{Guest, Unreachable};
use sandboxd_store::SandboxRecord;

pub use self::signed::{find_signer, parse as parse_signed};
pub use self::target::{Destination, Resolved, Target};
use crate::app::App;
use crate::body::drain;
use crate::error::ApiError;
use crate::limits::Ticket;

/// How long to wait, after a connection has broken, for word that the VM has ended. A user's server
/// may break one at any time. The agent doesn't, and a container's end waits for its disk.
const DEATH_GRACE: Duration = Duration::from_millis(200);
const AGENT_DEATH_GRACE: Duration = Duration::from_secs(5);

pub async fn forward(app: &App, target: Target, request: Request) -> Response {
    let sandbox = match app.scheduler.find(&target.id).await {
        Ok(Some(sandbox)) => sandbox,
        Ok(None) => return refuse(request, missing(app, &target).await).await.into_response(),
        Err(error) => return refuse(request, error.into()).await.into_response(),
    };
    if let Some(token) =
        sandbox.record().traffic_token.as_ref().filter(|_| target.port != ENVD_PORT)
    {
        let given = request.headers().get(TRAFFIC_TOKEN_HEADER);
        if !given.is_some_and(|given| secrets_match(given.as_bytes(), token.as_bytes())) {
            let message = "this sandbox needs its traffic access token in the \
                E2B-Traffic-Access-Token header";
            return refuse(request, ApiError::new(StatusCode::FORBIDDEN, message))
                .await
                .into_response();
        }
    }
    let reached = match sandbox.guest() {
        Some(guest) => Ok(guest),
        None if may_wake(&sandbox.record(), &target, &request) => sandbox.reach().await,
        None => Err(Error::NotFound(String::new())),
    };
    let guest = match reached {
        Ok(guest) => guest,
        Err(Error::NotFound(_)) => {
            return refuse(request, missing(app, &target).await).await.into_response();
        }
        Err(error) => {
            // The caller may hold nothing but the id, so what went wrong is for the log.
            tracing::warn!(id = target.id, "resuming for traffic: {error}");
            let message =
                format!("sandbox {} is paused and did not resume; connect says why", target.id);
            return refuse(request, ApiError::new(StatusCode::BAD_GATEWAY, message))
                .await
                .into_response();
        }
    };
    let (id, port, record) = (&target.id, target.port, sandbox.record());
    let grace = if port == ENVD_PORT { AGENT_DEATH_GRACE } else { DEATH_GRACE };
    let message =
        match exchange(&guest, &target, record.spec.network.mask_request_host.as_deref(), request)
            .await
        {
            Ok(response) if port == ENVD_PORT && is_rpc_stream(&response) => {
                return response.map(|body| {
                    streams::explain_breaks(body, app.sandboxes.clone(), sandbox, guest)
                });
            }
            Ok(response) => return response,
            Err(Unreachable::PortClosed) => {
                format!(
                    "sandbox {id} is running, but the port is not open: nothing listens on {port}"
                )
            }
            Err(Unreachable::Failed(_)) if guest.ends_within(grace).await => match guest.loss() {
                Some(fate) if !sandbox.record().seems_paused() => fate.into(),
                _ => return missing(app, &target).await.into_response(),
            },
            Err(Unreachable::Failed(why)) => {
                format!("port {port} of sandbox {id} gave no answer: {why}")
            }
        };
    ApiError::new(StatusCode::BAD_GATEWAY, message).into_response()
}

/// envd checks its token itself, but only once it runs.
fn may_wake(record: &SandboxRecord, target: &Target, request: &Request) -> bool {
    let Some(token) = record.access_token.as_ref().filter(|_| target.port == ENVD_PORT) else {
        return true;
    };
    has_access_token(request.headers(), request.uri(), token)
}

/// Whether a request to envd carries this token, or is signed with it.
pub fn has_access_token(headers: &HeaderMap, uri: &Uri, token: &str) -> bool {
    let given = headers.get(TOKEN_HEADER);
    given.is_some_and(|given| secrets_match(given.as_bytes(), token.as_bytes()))
        || Query::try_from_uri(uri).is_ok_and(|Query(url)| signed::signer_test(&url)(token))
}

fn is_rpc_stream(response: &Response) -> bool {
    let headers = response.headers();
    headers.get(header::CONTENT_TYPE).is_some_and(|name| name == frame::CONTENT_TYPE)
        && !headers.contains_key(header::CONTENT_LENGTH)
}

pub async fn refuse(request: Request, error: ApiError) -> ApiError {
    drain(request.into_body()).await;
    error
}

async fn missing(app: &App, target: &Target) -> ApiError {
    ApiError::new(StatusCode::BAD_GATEWAY, app.sandboxes.explain_missing(None, &target.id).await)
}

async fn exchange(
    guest: &Arc<Guest>,
    target: &Target,
    host_mask: Option<&str>,
    mut request: Request,
) -> Result<Response, Unreachable> {
    let client =
        request.headers().contains_key(header::UPGRADE).then(|| hyper::upgrade::on(&mut request));
    let ticket = Ticket::of(request.extensions());
    headers::for_guest(request.headers_mut(), target, host_mask);
    *request.version_mut() = Version::HTTP_11;

    let request = request.map(|body| body.map_err(Into::into).boxed_unsync());
    let mut response = guest.send(target.port, request).await?;
    let is_upgrade = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    if is_upgrade {
        let client =
            client.ok_or_else(|| Unreachable::Failed("it switched protocols unasked".into()))?;
        let guest = guest.clone();
        tokio::spawn(splice(ticket, client, hyper::upgrade::on(&mut response), async move {
            guest.ended().await
        }));
    }
    headers::for_client(response.headers_mut(), target, is_upgrade);
    // An HTTP/1.0 server in the guest is no reason to close the client's connection.
    *response.version_mut() = Version::HTTP_11;
    Ok(response.map(Body::new))
}

pub async fn splice(
    ticket: Ticket,
    client: OnUpgrade,
    guest: OnUpgrade,
    end: impl Future<Output = ()>,
) {
    ticket.mark_upgraded();
    let Ok((client, guest)) = tokio::try_join!(client, guest) else {
        return;
    };
    let (mut client, mut guest) = (TokioIo::new(client), TokioIo::new(guest));
    tokio::select! {
        _ = tokio::io::copy_bidirectional(&mut client, &mut guest) => {}
        () = end => {}
        () = ticket.connection().closed() => {}
    }
}
