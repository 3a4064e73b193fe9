//! A key's own team, and the names of all teams for the operator's command line.

use axum::Json;
use axum::http::{HeaderMap, StatusCode};
use sandboxd_api::{API_KEY_HEADER, TeamFilter};

use crate::error::ApiError;
use crate::extract::{Params, Shared, Team};
use crate::reply::Result;

pub async fn own(app: Shared, Team(team): Team) -> Json<Vec<sandboxd_api::Team>> {
    let (team_id, name) = (team.as_str().into(), app.events.team_name(&team).to_string());
    Json(vec![sandboxd_api::Team { team_id, name, api_key: String::new(), is_default: true }])
}

pub async fn list(
    app: Shared,
    headers: HeaderMap,
    Params(filter): Params<TeamFilter>,
) -> Result<Json<Vec<String>>> {
    if !headers.get(API_KEY_HEADER).is_some_and(|key| app.keys.is_operator(key.as_bytes())) {
        let message = "only root on the daemon's host may list the teams";
        return Err(ApiError::new(StatusCode::UNAUTHORIZED, message));
    }
    let teams = match &filter.sandbox {
        Some(prefix) => app.store.teams_of_sandbox(prefix).await?,
        None => app.store.teams().await?,
    };
    Ok(Json(teams.into_iter().map(|team| team.name).collect()))
}
