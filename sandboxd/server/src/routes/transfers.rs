//! The daemon's part of `sandboxd export` and `sandboxd import`. The files pass through a folder on
//! its host, and the daemon trusts them, so only the operator may ask.

use axum::Json;
use axum::http::{HeaderMap, StatusCode};
use sandboxd_api::Transfer;

use crate::app::App;
use crate::error::ApiError;
use crate::extract::{Object, Shared, Team, key_in};
use crate::reply::Result;

pub async fn export(
    app: Shared,
    headers: HeaderMap,
    Team(team): Team,
    Object(body): Object<Transfer>,
) -> Result<Json<String>> {
    require_operator(&app, &headers)?;
    let name = body.name.unwrap_or_default().parse()?;
    app.templates.export(&team, &name, app.staging_folder.clone()).await?;
    Ok(Json(name.id()))
}

pub async fn import(
    app: Shared,
    headers: HeaderMap,
    Team(team): Team,
    Object(body): Object<Transfer>,
) -> Result<Json<String>> {
    require_operator(&app, &headers)?;
    let name = body.name.map(|name| name.parse()).transpose()?;
    Ok(Json(app.templates.import(&team, name, app.staging_folder.clone()).await?.id()))
}

fn require_operator(app: &App, headers: &HeaderMap) -> Result<()> {
    let message = "only root on the daemon's host may export and import";
    let team = key_in(headers).and_then(|key| app.keys.operators_team(key));
    team.map(drop).ok_or_else(|| ApiError::new(StatusCode::UNAUTHORIZED, message))
}
