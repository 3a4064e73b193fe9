//! A team's webhooks, and how sending to each has gone.

use axum::Json;
use sandboxd_api::{self as api, DeliveryAttempt, Paging, Webhook, WebhookOptions};
use sandboxd_common::Error;
use sandboxd_events::{check_url, kind};
use sandboxd_store::{Cursor, Delivery, WebhookRecord, WebhookTarget, now};

use super::paging::Window;
use super::secrets::require_encryption;
use crate::app::App;
use crate::error::ApiError;
use crate::extract::{Caller, Id, Object, Params, Shared};
use crate::reply::{Created, Empty, JsonWith, Page, Result};

const MAX_WEBHOOKS: usize = 16;
const MAX_TEXT_BYTES: usize = 256;

pub async fn create(
    app: Shared,
    caller: Caller,
    Object(body): Object<WebhookOptions>,
) -> Result<Created<Webhook>> {
    if app.store.webhooks(&caller.team).await?.len() >= MAX_WEBHOOKS {
        return Err(
            Error::Conflict(format!("a team may have at most {MAX_WEBHOOKS} webhooks")).into()
        );
    }
    // Earlier events must not be queued for it.
    app.events.flush().await?;
    let blank = WebhookRecord {
        id: uuid::Uuid::new_v4().to_string(),
        team: caller.team.clone(),
        name: String::new(),
        kinds: Vec::new(),
        is_enabled: true,
        target: WebhookTarget { url: String::new(), secret: String::new() },
        created_at: now(),
    };
    save(&app, &caller, blank, body).await.map(JsonWith)
}

pub async fn update(
    app: Shared,
    caller: Caller,
    Id(id): Id,
    Object(body): Object<WebhookOptions>,
) -> Result<Json<Webhook>> {
    save(&app, &caller, find(&app, &caller, &id).await?, body).await.map(Json)
}

async fn save(
    app: &App,
    caller: &Caller,
    mut it: WebhookRecord,
    body: WebhookOptions,
) -> Result<Webhook> {
    (it.name, it.kinds) = (body.name.unwrap_or(it.name), body.events.unwrap_or(it.kinds));
    it.is_enabled = body.enabled.unwrap_or(it.is_enabled);
    it.target.url = body.url.unwrap_or(it.target.url);
    it.target.secret = body.signature_secret.unwrap_or(it.target.secret);
    for (field, text) in [("name", &it.name), ("signatureSecret", &it.target.secret)] {
        if !(1..=MAX_TEXT_BYTES).contains(&text.len()) || text.contains(char::is_control) {
            let message =
                format!("{field} has 1 to {MAX_TEXT_BYTES} bytes, and no control characters");
            return Err(ApiError::bad_request(message));
        }
    }
    check_url(&it.target.url).map_err(ApiError::bad_request)?;
    let mut seen = std::collections::HashSet::new();
    it.kinds.retain(|kind| seen.insert(kind.clone()));
    if it.kinds.is_empty() || it.kinds.iter().any(|it| !kind::ALL.contains(&&**it)) {
        let message = format!("events must have some of these: {}", kind::ALL.join(", "));
        return Err(ApiError::bad_request(message));
    }
    require_encryption(app)?;
    app.store.save_webhook(&it).await?;
    Ok(view(caller, it))
}

pub async fn list(app: Shared, caller: Caller) -> Result<Json<Vec<Webhook>>> {
    Ok(Json(
        app.store.webhooks(&caller.team).await?.into_iter().map(|it| view(&caller, it)).collect(),
    ))
}

pub async fn get(app: Shared, caller: Caller, Id(id): Id) -> Result<Json<Webhook>> {
    Ok(Json(view(&caller, find(&app, &caller, &id).await?)))
}

pub async fn delete(app: Shared, caller: Caller, Id(id): Id) -> Result<Empty<200>> {
    app.store.remove_webhook(&find(&app, &caller, &id).await?.id).await?;
    Ok(Empty)
}

pub async fn deliveries(
    app: Shared,
    caller: Caller,
    Id(id): Id,
    Params(paging): Params<Paging>,
) -> Result<Page<Vec<api::Delivery>>> {
    let (webhook, window) = (find(&app, &caller, &id).await?, Window::of(paging)?);
    let found = app.store.deliveries(&webhook, window.after.as_ref(), window.wanted()).await?;
    let place = |it: &Delivery| Cursor { started_at: it.event.at, id: it.event.id.clone() };
    Ok(window.page(&found, place, |it| delivery(it.clone())))
}

async fn find(app: &App, caller: &Caller, id: &str) -> Result<WebhookRecord> {
    let found = app.store.webhooks(&caller.team).await?.into_iter().find(|it| it.id == id);
    found.ok_or_else(|| Error::NotFound(format!("there is no webhook '{id}'")).into())
}

fn view(caller: &Caller, it: WebhookRecord) -> Webhook {
    let origin = check_url(&it.target.url).map(|url| url.origin().ascii_serialization());
    Webhook {
        id: it.id,
        team_id: it.team.as_str().into(),
        name: it.name,
        url: if caller.key.is_read_only { origin.unwrap_or_default() } else { it.target.url },
        events: it.kinds,
        enabled: it.is_enabled,
        created_at: it.created_at,
    }
}

fn delivery(Delivery { event, attempts, due_at }: Delivery) -> api::Delivery {
    let attempts = attempts.into_iter().map(|it| DeliveryAttempt {
        id: it.id,
        timestamp: it.at,
        duration_ms: it.millis,
        response_http_status_code: it.status,
        error_message: it.error,
    });
    api::Delivery {
        event_id: event.id,
        event_type: event.kind,
        sandbox_id: event.sandbox_id,
        attempts: attempts.collect(),
        next_attempt_at: due_at,
    }
}
