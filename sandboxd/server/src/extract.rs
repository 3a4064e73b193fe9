//! Reads the parts of a request. Every failure is an [`ApiError`] that names its cause.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request};
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use futures_util::TryStreamExt;
use sandboxd_api::{API_KEY_HEADER, IDEMPOTENCY_KEY_HEADER};
use sandboxd_common::Error;
use sandboxd_events::note_asker;
use sandboxd_sandbox::Sandbox;
use sandboxd_store::{Store, TeamId, VolumeRecord, now};
use serde::de::DeserializeOwned;

use crate::app::App;
use crate::error::ApiError;
use crate::headers::FORWARDED_PROTO;
use crate::keys::{Grant, Key};
use crate::limits::Ticket;

const MAX_BODY_BYTES: usize = 1 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

pub type Shared = axum::extract::State<Arc<App>>;

/// The team whose key the request carries.
pub struct Team(pub TeamId);

impl FromRequestParts<Arc<App>> for Team {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self, ApiError> {
        Caller::from_request_parts(parts, app).await.map(|caller| Self(caller.team))
    }
}

pub async fn team_of(app: &App, headers: &HeaderMap) -> Result<TeamId, ApiError> {
    authenticate(app, headers).await.map(|caller| caller.team)
}

/// The key that the request carries, and the team that it acts for.
#[derive(Clone)]
pub struct Caller {
    pub team: TeamId,
    pub key: Arc<Key>,
}

impl Caller {
    pub fn refuse_read_only(&self) -> Result<(), ApiError> {
        match self.key.is_read_only {
            true => Err(ApiError::new(StatusCode::FORBIDDEN, "this API key is read-only")),
            false => Ok(()),
        }
    }
}

impl FromRequestParts<Arc<App>> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self, ApiError> {
        if let Some(known) = parts.extensions.get::<Self>() {
            return Ok(known.clone());
        }
        let caller = authenticate(app, &parts.headers).await?;
        if !parts.method.is_safe() {
            caller.refuse_read_only()?;
        }
        note_asker(caller.key.actor());
        tracing::Span::current().record("team", &*app.events.team_name(&caller.team));
        parts.extensions.insert(caller.clone());
        Ok(caller)
    }
}

/// Prometheus sends a key as a bearer token, and so does E2B's CLI for its routes about teams.
pub fn key_in(headers: &HeaderMap) -> Option<&[u8]> {
    let bearer = || headers.get(header::AUTHORIZATION)?.as_bytes().strip_prefix(b"Bearer ");
    headers.get(API_KEY_HEADER).map(|it| it.as_bytes()).or_else(bearer)
}

/// It asks the database, so a key is refused from the moment that it is removed.
async fn authenticate(app: &App, headers: &HeaderMap) -> Result<Caller, ApiError> {
    let refuse = |why: &str| {
        ApiError::new(StatusCode::UNAUTHORIZED, format!("{why}; `sandboxd env` prints a valid one"))
    };
    let given = key_in(headers).ok_or_else(|| refuse("the X-API-Key header has no API key"))?;
    if let Some(name) = app.keys.operators_team(given) {
        let missing = format!("there is no team '{name}'; `sandboxd team ls` lists them");
        let team = app.store.team_named(name).await?.ok_or(ApiError::bad_request(missing))?;
        app.events.note_team(&team.id, &team.name);
        return Ok(Caller { team: team.id, key: app.keys.table().operator.clone() });
    }
    let unknown = || refuse("this server does not know the API key");
    let record = app.store.key(given).await?.ok_or_else(unknown)?;
    if let Some(time) = record.options.expires_at.filter(|&time| time <= now()) {
        return Err(refuse(&format!("the API key has expired at {time:.0}")));
    }
    app.keys.note_use(&record);
    app.events.note_team(&record.team_id, &record.team);
    let (team, hash) = (record.team_id, record.hash);
    let key = app.keys.find(|table| table.by_hash(&hash)).await;
    let key = key.ok_or_else(|| Error::Busy("this node has yet to load the API key".into()))?;
    app.keys.find(|table| table.admit(&team)).await.ok_or_else(ApiError::suspended)?;
    Ok(Caller { team, key })
}

/// Whether a request comes from this machine. One that another node has passed on lacks this.
#[derive(Clone, Copy)]
pub struct IsLocal(pub bool);

/// A caller that is on this machine, or has a key.
pub struct Monitor;

impl FromRequestParts<Arc<App>> for Monitor {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self, ApiError> {
        // The table answers while the database is down.
        let has_key = key_in(&parts.headers).is_some_and(|given| {
            app.keys.operators_team(given).is_some()
                || app.keys.table().by_hash(&Store::hash_of_key(given)).is_some()
        });
        if has_key || parts.extensions.get::<IsLocal>().is_some_and(|it| it.0) {
            return Ok(Self);
        }
        let message = "from other machines, /metrics needs an API key, which may be read-only";
        Err(ApiError::new(StatusCode::UNAUTHORIZED, message))
    }
}

/// The variable part of the path, or a tuple of them.
pub struct Id<T = String>(pub T);

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Id<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        let path = Path::from_request_parts(parts, state).await;
        path.map(|Path(id)| Self(id)).map_err(|error| ApiError::bad_request(error.body_text()))
    }
}

/// The sandbox that the path names, if it belongs to the caller's team and has not ended.
pub struct Owned(pub Arc<Sandbox>);

impl FromRequestParts<Arc<App>> for Owned {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self, ApiError> {
        let Team(team) = Team::from_request_parts(parts, app).await?;
        let Id(id) = Id::<String>::from_request_parts(parts, app).await?;
        Ok(Self(app.scheduler.of_team(&team, &id).await?))
    }
}

/// The volume that the path names, if the request has a token for it.
pub struct OpenVolume {
    pub volume: VolumeRecord,
    pub grant: Grant,
}

impl FromRequestParts<Arc<App>> for OpenVolume {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self, ApiError> {
        let Id(id) = Id::<String>::from_request_parts(parts, app).await?;
        let key = app.keys.find(|table| table.by_volume_token(&id, &parts.headers)).await;
        let key = key.ok_or_else(ApiError::invalid_volume_token)?;
        let is_theirs = |it: &VolumeRecord| key.team.as_ref().is_none_or(|team| *team == it.team);
        let volume = app.store.volume(&id).await?.filter(is_theirs);
        let volume = volume.ok_or_else(|| Error::NotFound(format!("there is no volume '{id}'")))?;
        let mut grant = key.grant();
        if let Some(team) = &key.team {
            let active = app.keys.find(|table| table.admit(team)).await;
            grant = grant.and(active.ok_or_else(ApiError::suspended)?);
        }
        Ok(Self { volume, grant })
    }
}

/// The scheme, host and port at which the caller has reached us.
pub struct Origin(pub String);

impl<S: Send + Sync> FromRequestParts<S> for Origin {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        let text = |name: &str| parts.headers.get(name).and_then(|value| value.to_str().ok());
        let host = text(header::HOST.as_str()).and_then(|host| host.parse::<Authority>().ok());
        let host = host.ok_or_else(|| ApiError::bad_request("the request has no valid Host"))?;
        let scheme = if text(FORWARDED_PROTO) == Some("https") { "https" } else { "http" };
        Ok(Self(format!("{scheme}://{host}")))
    }
}

/// A request that is repeated with the same key takes effect once, and gets the same answer.
pub struct IdempotencyKey(pub Option<String>);

impl<S: Send + Sync> FromRequestParts<S> for IdempotencyKey {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        let Some(value) = parts.headers.get(IDEMPOTENCY_KEY_HEADER) else {
            return Ok(Self(None));
        };
        match value.to_str() {
            Ok(key) if (1..=255).contains(&key.len()) => Ok(Self(Some(key.into()))),
            _ => Err(ApiError::bad_request("an Idempotency-Key has 1 to 255 ASCII characters")),
        }
    }
}

/// The query string.
pub struct Params<T>(pub T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequestParts<S> for Params<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        let query = Query::try_from_uri(&parts.uri);
        query
            .map(|Query(params)| Self(params))
            .map_err(|error| ApiError::bad_request(error.body_text()))
    }
}

/// A JSON object, whatever the Content-Type says. No body counts as an empty object.
pub struct Object<T>(pub T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for Object<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        let ticket = Ticket::of(request.extensions());
        let json = read_body(request.into_body(), &ticket).await?;
        ticket.take_room(json.len()).await;
        parse_object(&json).map(Self)
    }
}

/// It keeps no list of the pieces, which could take many times their size.
pub async fn read_body(body: Body, ticket: &Ticket) -> Result<Bytes, ApiError> {
    let (mut pieces, mut bytes) = (body.into_data_stream(), Vec::new());
    let broken = |error| ApiError::bad_request(format!("the request's body broke off: {error}"));
    let read = async {
        while let Some(piece) = pieces.try_next().await.map_err(broken)? {
            if bytes.len() + piece.len() > MAX_BODY_BYTES {
                let message =
                    format!("the request's body is over the limit of {} MiB", MAX_BODY_BYTES >> 20);
                return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
            }
            ticket.hold(piece.len());
            bytes.extend_from_slice(&piece);
        }
        Ok(())
    };
    let late =
        |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the request's body did not arrive in time");
    tokio::time::timeout(BODY_TIMEOUT, read).await.map_err(late)??;
    Ok(bytes.into())
}

pub fn parse_object<T: DeserializeOwned>(bytes: &Bytes) -> Result<T, ApiError> {
    // Editors on Windows put a byte order mark before JSON too.
    let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).trim_ascii();
    let object: serde_json::Map<_, _> =
        serde_json::from_slice(if json.is_empty() { b"{}" } else { json }).map_err(|error| {
            ApiError::bad_request(format!("the body is not a valid JSON object: {error}"))
        })?;
    serde_path_to_error::deserialize(serde_json::Value::Object(object))
        .map_err(|error| ApiError::bad_request(format!("the body is invalid: {error}")))
}
