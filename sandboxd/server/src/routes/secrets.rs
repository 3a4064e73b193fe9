//! A team's secrets. No answer has a value.

use std::collections::BTreeMap;

use axum::Json;
use sandboxd_api::{NewSecret, Paging, Secret, SecretOptions, SecretUpdate};
use sandboxd_common::Error;
use sandboxd_events::kind;
use sandboxd_net::egress::{RANDOM_PREFIX, placeholder};
use sandboxd_store::{Cursor, SecretRecord, TeamId, now, random_hex};
use serde_json::json;

use super::idempotent::once;
use super::paging::Window;
use crate::app::App;
use crate::error::ApiError;
use crate::extract::{Caller, Id, IdempotencyKey, Object, Params, Shared, Team};
use crate::reply::{Created, Empty, JsonWith, NoContent, Page, Result};

pub const MAX_SECRETS: u32 = 1000;
const MAX_NAME_BYTES: usize = 128;
const MAX_VALUE_BYTES: usize = 16 << 10;
const ID_PREFIX: &str = "sec_";

pub async fn create(
    app: Shared,
    Team(team): Team,
    key: IdempotencyKey,
    Object(body): Object<NewSecret>,
) -> Result<Created<Secret>> {
    // As on E2B, the value doesn't count. Its digest would let it be guessed.
    let request = json!(["secret", body.name, body.metadata, body.randomized_placeholder]);
    once(app.clone(), team.clone(), key, request, add(app, team, body)).await.map(JsonWith)
}

async fn add(app: Shared, team: TeamId, body: NewSecret) -> Result<Secret> {
    let name = body.name.trim().to_ascii_lowercase();
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    if !(1..=MAX_NAME_BYTES).contains(&name.len())
        || !name.bytes().all(is_plain)
        || name.starts_with(ID_PREFIX)
    {
        return Err(ApiError::bad_request(format!(
            "a secret's name has 1 to {MAX_NAME_BYTES} letters, digits, - or _, and doesn't start with {ID_PREFIX}"
        )));
    }
    check(&body.value, body.metadata.as_ref())?;
    require_encryption(&app)?;
    if app.store.count_secrets(&team).await? >= MAX_SECRETS {
        return Err(
            Error::Conflict(format!("a team may have at most {MAX_SECRETS} secrets")).into()
        );
    }
    let random = (body.randomized_placeholder == Some(true)).then(random_hex::<24>);
    let created_at = now();
    let secret = SecretRecord {
        id: format!("{ID_PREFIX}{}", random_hex::<12>()),
        reference: random.map_or(name.clone(), |random| format!("{RANDOM_PREFIX}{random}")),
        name,
        version: 1,
        metadata: body.metadata.unwrap_or_default(),
        created_at,
        updated_at: created_at,
    };
    if !app.store.add_secret(&team, &secret, &body.value).await? {
        return Err(Error::Conflict(format!("the secret '{}' exists already", secret.name)).into());
    }
    announce(&app, &team, kind::SECRET_CREATED, &secret).await;
    Ok(view(&secret, true))
}

pub async fn list(
    app: Shared,
    caller: Caller,
    Params(paging): Params<Paging>,
) -> Result<Page<Vec<Secret>>> {
    let window = Window::of(paging)?;
    let found = app.store.secrets(&caller.team, window.after.as_ref(), window.wanted()).await?;
    let place = |it: &SecretRecord| Cursor { started_at: it.created_at, id: it.id.clone() };
    Ok(window.page(&found, place, |it| view(it, !caller.key.is_read_only)))
}

pub async fn get(
    app: Shared,
    caller: Caller,
    Id(id): Id,
    Params(options): Params<SecretOptions>,
) -> Result<Json<Secret>> {
    let secret = found(&id, app.store.secret(&caller.team, &id.to_ascii_lowercase()).await?)?;
    Ok(Json(view(&secret, !caller.key.is_read_only && options.include_placeholder != Some(false))))
}

pub async fn update(
    app: Shared,
    Team(team): Team,
    Id(id): Id,
    Object(SecretUpdate { value, metadata }): Object<SecretUpdate>,
) -> Result<Json<Secret>> {
    check(&value, metadata.as_ref())?;
    require_encryption(&app)?;
    let rotated =
        app.store.rotate_secret(&team, &id.to_ascii_lowercase(), &value, metadata.as_ref()).await?;
    let secret = found(&id, rotated)?;
    announce(&app, &team, kind::SECRET_UPDATED, &secret).await;
    Ok(Json(view(&secret, false)))
}

pub async fn delete(app: Shared, Team(team): Team, Id(id): Id) -> Result<NoContent> {
    let secret = found(&id, app.store.remove_secret(&team, &id.to_ascii_lowercase()).await?)?;
    announce(&app, &team, kind::SECRET_REMOVED, &secret).await;
    Ok(Empty)
}

pub fn require_encryption(app: &App) -> Result<()> {
    let why =
        "this is stored only encrypted, which begins once all the cluster's nodes are upgraded";
    if app.store.is_encrypting() { Ok(()) } else { Err(Error::Conflict(why.into()).into()) }
}

async fn announce(app: &App, team: &TeamId, kind: &str, secret: &SecretRecord) {
    app.events.record(team, "", kind, json!({"name": secret.name, "version": secret.version}));
    // It is tried again within a second.
    if let Err(error) = app.driver.networks().refresh(team).await {
        tracing::warn!("passing a changed secret on to running sandboxes: {error:#}");
    }
}

fn found(id: &str, secret: Option<SecretRecord>) -> Result<SecretRecord> {
    secret.ok_or_else(|| Error::NotFound(format!("there is no secret '{id}'")).into())
}

/// The limits on metadata are E2B's.
fn check(value: &str, metadata: Option<&BTreeMap<String, String>>) -> Result<()> {
    if value.trim().is_empty() || value.len() > MAX_VALUE_BYTES {
        let message =
            format!("a secret's value can't be blank, and has at most {MAX_VALUE_BYTES} bytes");
        return Err(ApiError::bad_request(message));
    }
    let sizes =
        Vec::from_iter(metadata.into_iter().flatten().map(|(key, value)| (key.len(), value.len())));
    if sizes.len() > 32
        || sizes.iter().any(|&(key, value)| key > 128 || value > 1024)
        || sizes.iter().map(|(key, value)| key + value).sum::<usize>() > 8192
    {
        return Err(ApiError::bad_request(
            "a secret's metadata may have 32 keys of 128 bytes, values of 1024 bytes, and 8192 bytes in all",
        ));
    }
    Ok(())
}

fn view(secret: &SecretRecord, with_placeholder: bool) -> Secret {
    Secret {
        secret_id: secret.id.clone(),
        name: secret.name.clone(),
        current_version: secret.version,
        metadata: secret.metadata.clone(),
        created_at: secret.created_at,
        updated_at: secret.updated_at,
        randomized_placeholder: secret.reference != secret.name,
        placeholder: with_placeholder.then(|| placeholder(&secret.reference)),
    }
}
