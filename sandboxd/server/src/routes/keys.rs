//! A team's API keys. Only an admin key changes them, so that a key which has leaked can't be used
//! to make another that outlives it.

use axum::Json;
use axum::http::StatusCode;
use sandboxd_api::{ApiKey, KeyMask, KeyName};
use sandboxd_common::Error;
use sandboxd_store::{KeyOptions, KeyRecord, Store, check_key_name};

use crate::app::App;
use crate::error::ApiError;
use crate::extract::{Caller, Id, Object, Shared, Team};
use crate::keys::Keys;
use crate::reply::{Created, Empty, JsonWith, NoContent, Result};

const MAX_KEYS: usize = 1000;

pub async fn list(app: Shared, Team(team): Team) -> Result<Json<Vec<ApiKey>>> {
    let keys = app.store.keys().await?.into_iter().filter(|key| key.team_id == team);
    Ok(Json(keys.map(view).collect()))
}

pub async fn create(
    app: Shared,
    caller: Caller,
    Object(KeyName { name }): Object<KeyName>,
) -> Result<Created<ApiKey>> {
    require_admin(&caller)?;
    check_key_name(&name).map_err(ApiError::bad_request)?;
    let mut keys = app.store.keys().await?;
    keys.retain(|key| key.team_id == caller.team);
    if keys.len() >= MAX_KEYS {
        return Err(Error::Conflict(format!("a team may have at most {MAX_KEYS} keys")).into());
    }
    let expires_at = match keys.iter().find(|it| it.id == caller.key.id) {
        Some(own) => own.options.expires_at,
        None if caller.key.team.is_none() => None,
        // It was removed while the request's body was read.
        None => return Err(ApiError::new(StatusCode::UNAUTHORIZED, "this key has been removed")),
    };
    let (key, options) =
        (Store::generate_key(), KeyOptions { name, expires_at, ..Default::default() });
    let team = app.events.team_name(&caller.team);
    let record = app.store.add_key_with(&team, &key, options, Some(caller.key.actor())).await?;
    Ok(JsonWith(ApiKey { key: Some(key), ..view(record) }))
}

pub async fn rename(
    app: Shared,
    caller: Caller,
    Id(id): Id,
    Object(KeyName { name }): Object<KeyName>,
) -> Result<Json<ApiKey>> {
    let mut key = find(&app, &caller, &id).await?;
    check_key_name(&name).map_err(ApiError::bad_request)?;
    key.options.name = name;
    app.store.rename_key(&key, Some(caller.key.actor())).await?;
    Ok(Json(view(key)))
}

pub async fn delete(app: Shared, caller: Caller, Id(id): Id) -> Result<NoContent> {
    app.store.remove_key(&find(&app, &caller, &id).await?.id, Some(caller.key.actor())).await?;
    // By then, every node refuses its tokens too.
    tokio::time::sleep(2 * Keys::POLL_INTERVAL).await;
    Ok(Empty)
}

fn require_admin(caller: &Caller) -> Result<()> {
    let why = "only a key from `sandboxd key create --admin` may make, rename or remove keys";
    if caller.key.is_admin { Ok(()) } else { Err(ApiError::new(StatusCode::FORBIDDEN, why)) }
}

async fn find(app: &App, caller: &Caller, id: &str) -> Result<KeyRecord> {
    require_admin(caller)?;
    let found = app.store.key_by_id(id).await?.filter(|key| key.team_id == caller.team);
    found.ok_or_else(|| Error::NotFound(format!("there is no API key '{id}'")).into())
}

fn view(key: KeyRecord) -> ApiKey {
    let KeyOptions { name, is_read_only, is_admin, expires_at } = key.options;
    ApiKey {
        id: key.id,
        name,
        key: None,
        mask: KeyMask {
            prefix: "e2b_".into(),
            value_length: 40,
            masked_value_prefix: String::new(),
            masked_value_suffix: key.suffix,
        },
        created_at: key.created_at,
        last_used: key.last_used_at,
        expires_at,
        read_only: is_read_only,
        admin: is_admin,
    }
}
