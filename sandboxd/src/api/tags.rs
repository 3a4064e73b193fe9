//! A template's tags.

use axum::Json;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::extract::{Id, Object, Params, Team};
use super::templates::Described;
use super::{ApiError, Shared};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Change {
    #[serde(alias = "target")]
    name: String,
    tags: Vec<String>,
}

pub async fn add(
    app: Shared,
    Team(team): Team,
    Object(body): Object<Change>,
) -> Result<(StatusCode, Json<Value>), ApiError> {
    let (build, tags) = app.engine.add_tags(&team, &body.name.parse()?, &body.tags).await?;
    Ok((StatusCode::CREATED, Json(json!({"buildID": build.id, "tags": tags}))))
}

pub async fn remove(
    app: Shared,
    Team(team): Team,
    Object(body): Object<Change>,
) -> Result<StatusCode, ApiError> {
    app.engine.remove_tags(&team, &body.name.parse()?, &body.tags).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn list(app: Shared, Team(team): Team, Id(name): Id) -> Result<Json<Value>, ApiError> {
    let tags = Described::find(&app, &team, &name).await?.tags.into_iter();
    Ok(Json(
        tags.map(|it| json!({"tag": it.tag, "buildID": it.build_id, "createdAt": it.created_at}))
            .collect(),
    ))
}

pub async fn count(app: Shared, Team(team): Team, Id(name): Id) -> Result<Json<Value>, ApiError> {
    Ok(Json(json!({"total": Described::find(&app, &team, &name).await?.tags.len()})))
}

#[derive(Deserialize)]
pub struct Question {
    tag: String,
}

pub async fn exists(
    app: Shared,
    Team(team): Team,
    Id(name): Id,
    Params(asked): Params<Question>,
) -> Result<Json<Value>, ApiError> {
    let (tags, tag) =
        (Described::find(&app, &team, &name).await?.tags, asked.tag.trim().to_ascii_lowercase());
    Ok(Json(json!({"exists": tags.iter().any(|it| it.tag == tag), "normalizedTag": tag})))
}
