//! Carries requests to envd and to any other port of a sandbox, with streams and WebSockets.
//!
//! E2B's clients choose their exception by the words of a 502, so those are kept as they are.

mod access;
mod headers;
mod preview;
mod query;
mod record;
mod revocable;
mod signed;
mod step;
mod streams;
mod target;

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, Version, header};
use axum::response::{IntoResponse, Response};
use guest_protocol::{ENVD_PORT, frame};
use http_body_util::BodyExt;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use sandboxd_api::READS_ONLY_HEADER;
use sandboxd_common::Error;
use sandboxd_machine::{Guest, Unreachable};
use sandboxd_sandbox::{DiskCopy, Sandbox};
use tokio::io::{AsyncRead, AsyncWrite};

pub use self::access::signed_url;
use self::access::{Access, authorize};
pub use self::preview::sign as sign_preview;
use self::record::Call;
use self::revocable::ENDED;
pub use self::revocable::revocable;
pub use self::signed::{find_signer, parse as parse_signed};
pub use self::target::{Destination, Resolved, Target};
use crate::app::App;
use crate::body::drain;
use crate::error::ApiError;
use crate::keys::Grant;
use crate::limits::Ticket;

/// How long to wait, after a connection has broken, for word that the VM has ended. A user's server
/// may break one at any time. The agent doesn't, and a container's end waits for its disk.
const DEATH_GRACE: Duration = Duration::from_millis(200);
const AGENT_DEATH_GRACE: Duration = Duration::from_secs(5);

/// The guest that a request goes to.
struct Reached {
    sandbox: Arc<Sandbox>,
    guest: Arc<Guest>,
    /// The guest is that of this copy, if the sandbox is paused.
    copy: Option<Arc<DiskCopy>>,
}

pub async fn forward(app: &App, target: Target, request: Request) -> Response {
    let (mut parts, body) = request.into_parts();
    let (reached, Access { grant, cookie, is_authorized, .. }) =
        match reach(app, &target, &mut parts).await {
            Ok(found) => found,
            Err(error) => {
                drain(body).await;
                return error.into_response();
            }
        };
    let call =
        if is_authorized { Call::begin(app, &reached, target.port, &parts).await } else { None };
    let body = match &call {
        Some(call) => call.watch_request(body),
        None => body,
    };
    let request = Request::from_parts(parts, body);
    let mut response = tokio::select! {
        biased;
        () = grant.clone().ended() => Err(ApiError::new(StatusCode::UNAUTHORIZED, ENDED)),
        answer = send(app, &target, &reached, grant.clone(), request) => answer,
    }
    .into_response();
    if let Some(call) = call {
        response = call.watch_reply(response);
    }
    if let Some(cookie) = cookie {
        response.headers_mut().append(header::SET_COOKIE, cookie);
    }
    response.map(|body| revocable(body, grant, reached.copy))
}

async fn reach(
    app: &App,
    target: &Target,
    parts: &mut Parts,
) -> Result<(Reached, Access), ApiError> {
    let Some(sandbox) = app.scheduler.find(&target.id).await? else {
        return Err(missing(app, target).await);
    };
    let access = authorize(app, &sandbox.record(), target, parts).await?;
    let mut guest = match sandbox.guest() {
        Some(guest) => Ok(guest),
        None if access.may_wake => sandbox.reach().await,
        None => return Err(missing(app, target).await),
    };
    let mut copy = None;
    if matches!(guest, Err(Error::NotFound(_))) && only_reads_files(target, parts) {
        guest = match sandbox.disk_copy().await {
            Ok(Some(found)) => Ok(copy.insert(found).guest.clone()),
            Ok(None) => sandbox.reach().await,
            Err(Error::NotFound(why)) => Err(Error::NotFound(why)),
            Err(error) => return Err(error.into()),
        };
    }
    match guest {
        Ok(guest) => Ok((Reached { sandbox, guest, copy }, access)),
        Err(Error::NotFound(_)) => Err(missing(app, target).await),
        Err(error) => {
            // The caller may hold nothing but the id, so what went wrong is for the log.
            tracing::warn!(id = target.id, "resuming for traffic: {error}");
            let message =
                format!("sandbox {} is paused and did not resume; connect says why", target.id);
            Err(ApiError::new(StatusCode::BAD_GATEWAY, message))
        }
    }
}

fn only_reads_files(target: &Target, parts: &Parts) -> bool {
    target.port == ENVD_PORT
        && match parts.uri.path() {
            "/files" => [Method::GET, Method::HEAD].contains(&parts.method),
            "/filesystem.Filesystem/Stat" | "/filesystem.Filesystem/ListDir" => true,
            "/process.Process/Start" => parts.headers.contains_key(READS_ONLY_HEADER),
            _ => false,
        }
}

async fn send(
    app: &App,
    target: &Target,
    Reached { sandbox, guest, .. }: &Reached,
    grant: Grant,
    request: Request,
) -> Result<Response, ApiError> {
    let (id, port, record) = (&target.id, target.port, sandbox.record());
    let grace = if port == ENVD_PORT { AGENT_DEATH_GRACE } else { DEATH_GRACE };
    let mask = record.spec.network.mask_request_host.as_deref();
    let message = match exchange(guest, target, mask, grant, request).await {
        Ok(response) if port == ENVD_PORT && is_rpc_stream(&response) => {
            return Ok(response.map(|body| {
                streams::explain_breaks(body, app.sandboxes.clone(), sandbox.clone(), guest.clone())
            }));
        }
        Ok(response) => return Ok(response),
        Err(Unreachable::PortClosed) => {
            format!("sandbox {id} is running, but the port is not open: nothing listens on {port}")
        }
        Err(Unreachable::Failed(_)) if guest.ends_within(grace).await => match guest.loss() {
            Some(fate) if !sandbox.record().seems_paused() => fate.into(),
            _ => return Err(missing(app, target).await),
        },
        Err(Unreachable::Failed(why)) => {
            format!("port {port} of sandbox {id} gave no answer: {why}")
        }
    };
    Err(ApiError::new(StatusCode::BAD_GATEWAY, message))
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
    /// Those of the guest's agent and of the code interpreter. SDKs show only the message.
    const SDK_PORTS: [u16; 2] = [guest_protocol::ENVD_PORT, 49999];
    let why = app.sandboxes.explain_missing(None, &target.id).await;
    let error = ApiError::new(StatusCode::BAD_GATEWAY, why);
    let is_visitor = !target.on_api_host && !SDK_PORTS.contains(&target.port);
    if is_visitor { error.for_visitor_of(&target.id) } else { error }
}

async fn exchange(
    guest: &Arc<Guest>,
    target: &Target,
    host_mask: Option<&str>,
    grant: Grant,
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
            tokio::select! {
                () = guest.ended() => {}
                () = grant.ended() => {}
            }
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
    relay(ticket, client, async { guest.await.ok().map(TokioIo::new) }, end).await;
}

/// Passes bytes both ways, from the client's upgrade until either side or `end` is done.
pub async fn relay(
    ticket: Ticket,
    client: OnUpgrade,
    guest: impl Future<Output = Option<impl AsyncRead + AsyncWrite + Unpin>>,
    end: impl Future<Output = ()>,
) {
    ticket.mark_upgraded();
    let Some(mut guest) = guest.await else { return };
    let Ok(mut client) = client.await.map(TokioIo::new) else { return };
    tokio::select! {
        _ = tokio::io::copy_bidirectional(&mut client, &mut guest) => {}
        () = end => {}
        () = ticket.connection().closed() => {}
    }
}
