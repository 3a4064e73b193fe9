//! A template's tags.

use axum::Json;
use sandboxd_api::{AddedTags, Tag, TagChange, TagCount, TagExists, TagQuery};

use super::templates::Described;
use crate::extract::{Id, Object, Params, Shared, Team};
use crate::reply::{Created, Empty, JsonWith, NoContent, Result};

pub async fn add(
    app: Shared,
    Team(team): Team,
    Object(body): Object<TagChange>,
) -> Result<Created<AddedTags>> {
    let (build, tags) = app.templates.add_tags(&team, &body.name.parse()?, &body.tags).await?;
    Ok(JsonWith(AddedTags { build_id: build.id, tags }))
}

pub async fn remove(
    app: Shared,
    Team(team): Team,
    Object(body): Object<TagChange>,
) -> Result<NoContent> {
    app.templates.remove_tags(&team, &body.name.parse()?, &body.tags).await?;
    Ok(Empty)
}

pub async fn list(app: Shared, Team(team): Team, Id(name): Id) -> Result<Json<Vec<Tag>>> {
    let tags = Described::find(&app, &team, &name).await?.tags.into_iter();
    Ok(Json(
        tags.map(|it| Tag { tag: it.tag, build_id: it.build_id, created_at: it.created_at })
            .collect(),
    ))
}

pub async fn count(app: Shared, Team(team): Team, Id(name): Id) -> Result<Json<TagCount>> {
    Ok(Json(TagCount { total: Described::find(&app, &team, &name).await?.tags.len() }))
}

pub async fn exists(
    app: Shared,
    Team(team): Team,
    Id(name): Id,
    Params(query): Params<TagQuery>,
) -> Result<Json<TagExists>> {
    let tags = Described::find(&app, &team, &name).await?.tags;
    let tag = query.tag.trim().to_ascii_lowercase();
    Ok(Json(TagExists { exists: tags.iter().any(|it| it.tag == tag), normalized_tag: tag }))
}
