//! Lists, describes and deletes templates. A template's id is its name.

use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use guest_image::{STOCK, Stock};
use guest_protocol::ENVD_VERSION;
use sandboxd_engine::{DEFAULT_TAG, Name};
use sandboxd_store::{
    BuildRecord, BuildStatus, Cursor, SnapshotFilter, TagRecord, TeamId, UserTemplate,
};
use serde_json::{Value, json};

use super::extract::{Id, Object, Params, Team};
use super::paging::Paging;
use super::unbuilt::Others;
use super::{ApiError, Shared};

/// Stands for the build of a stock template that nobody has used yet.
const NO_BUILD: &str = "00000000-0000-0000-0000-000000000000";

pub struct Described {
    template: UserTemplate,
    /// Newest first.
    builds: Vec<BuildRecord>,
    pub tags: Vec<TagRecord>,
    stock: Option<&'static Stock>,
}

impl Described {
    pub async fn find(app: &Shared, team: &TeamId, text: &str) -> Result<Self, ApiError> {
        let name = Name::existing(text)?;
        if let Some(stock) = Stock::named(&name.name) {
            return Self::of_stock(app, stock).await;
        }
        Self::of(
            app,
            team,
            app.engine
                .store
                .user_template(team, &name.name)
                .await?
                .ok_or_else(|| name.missing())?,
        )
        .await
    }

    async fn of(app: &Shared, team: &TeamId, template: UserTemplate) -> Result<Self, ApiError> {
        let store = &app.engine.store;
        Ok(Self {
            builds: store.builds(team, &template.name).await?,
            tags: store.tags(team, &template.name).await?,
            template,
            stock: None,
        })
    }

    async fn of_stock(app: &Shared, stock: &'static Stock) -> Result<Self, ApiError> {
        let (row, shape) =
            (app.engine.store.template(stock.name).await?, app.engine.stock_shape(stock));
        let build = BuildRecord {
            status: if row.is_some() { BuildStatus::Ready } else { BuildStatus::Waiting },
            id: row.map_or(NO_BUILD.into(), |row| row.build_id),
            cpus: shape.cpus,
            memory_mib: shape.memory_mib,
            disk_mib: shape.disk_mib,
            ..BuildRecord::default()
        };
        let tag = TagRecord {
            tag: DEFAULT_TAG.into(),
            build_id: build.id.clone(),
            created_at: build.created_at,
        };
        let template =
            UserTemplate { name: stock.name.into(), build_count: 1, ..UserTemplate::default() };
        Ok(Self { template, builds: vec![build], tags: vec![tag], stock: Some(stock) })
    }

    fn tags_of(&self, build: &BuildRecord) -> Vec<&str> {
        self.tags.iter().filter(|it| it.build_id == build.id).map(|it| it.tag.as_str()).collect()
    }

    fn build_view(&self, build: &BuildRecord) -> Value {
        let mut view = json!({
            "buildID": build.id,
            "status": build.status,
            "createdAt": build.created_at,
            "updatedAt": build.finished_at.unwrap_or(build.created_at),
            "cpuCount": build.cpus,
            "memoryMB": build.memory_mib,
            "diskSizeMB": build.disk_mib,
            "envdVersion": ENVD_VERSION,
            "tags": self.tags_of(build),
        });
        if let Some(at) = build.finished_at {
            view["finishedAt"] = json!(at);
        }
        view
    }

    /// It has the fields of each version of the routes. They are those of the build that serves.
    fn view(&self) -> Value {
        let (template, none) =
            (&self.template, BuildRecord { id: NO_BUILD.into(), ..BuildRecord::default() });
        let usual = self.builds.iter().find(|build| self.tags_of(build).contains(&DEFAULT_TAG));
        let tagged = || self.builds.iter().find(|build| !self.tags_of(build).is_empty());
        let shown = usual.or_else(tagged).or(self.builds.first()).unwrap_or(&none);
        let mut view = json!({
            "templateID": template.name,
            "names": [template.name],
            "aliases": [template.name],
            "tags": self.tags.iter().map(|it| &it.tag).collect::<Vec<_>>(),
            "public": self.stock.is_some(),
            "isDefault": self.stock.is_some(),
            "description": self.stock.map(|stock| stock.description),
            "createdAt": template.created_at,
            "updatedAt": shown.finished_at.unwrap_or(shown.created_at),
            "createdBy": null,
            "lastSpawnedAt": template.spawned_at,
            "spawnCount": template.spawn_count,
            "buildCount": template.build_count,
            "buildID": shown.id,
            "buildStatus": shown.status,
            "cpuCount": shown.cpus,
            "memoryMB": shown.memory_mib,
            "diskSizeMB": shown.disk_mib,
            "envdVersion": ENVD_VERSION,
        });
        if let Some(build) = usual {
            view["defaultBuild"] = self.build_view(build);
        }
        view
    }

    fn builds_after(&self, paging: &Paging) -> Result<Vec<&BuildRecord>, ApiError> {
        let (last, _) = (paging.after()?, paging.wanted()?);
        let is_later = |build: &&BuildRecord| {
            last.as_ref()
                .is_none_or(|last| (build.created_at, &build.id) < (last.started_at, &last.id))
        };
        Ok(self.builds.iter().filter(is_later).collect())
    }
}

fn place_of(build: &&BuildRecord) -> Cursor {
    Cursor { started_at: build.created_at, id: build.id.clone() }
}

async fn some(
    app: &Shared,
    team: &TeamId,
    after: Option<Cursor>,
    limit: u32,
) -> Result<Vec<Described>, ApiError> {
    let mut found = Vec::new();
    for template in app.engine.store.user_templates(team, after, limit).await? {
        found.push(Described::of(app, team, template).await?);
    }
    Ok(found)
}

pub async fn list_v1(app: Shared, Team(team): Team) -> Result<Json<Value>, ApiError> {
    Ok(Json(some(&app, &team, None, u32::MAX).await?.iter().map(Described::view).collect()))
}

pub async fn list_v2(
    app: Shared,
    Team(team): Team,
    Params(paging): Params<Paging>,
) -> Result<Response, ApiError> {
    let found = some(&app, &team, paging.after()?, paging.wanted()?).await?;
    Ok(paging.reply(
        &found,
        |it| Cursor { started_at: it.template.created_at, id: it.template.name.clone() },
        Described::view,
    ))
}

pub async fn stock(app: Shared, _: Team) -> Result<Json<Vec<Value>>, ApiError> {
    let mut views = Vec::new();
    for stock in STOCK {
        views.push(Described::of_stock(&app, stock).await?.view());
    }
    Ok(Json(views))
}

pub async fn get_v1(
    app: Shared,
    Team(team): Team,
    Id(name): Id,
    Params(paging): Params<Paging>,
) -> Result<Response, ApiError> {
    let found = Described::find(&app, &team, &name).await?;
    let builds = found.builds_after(&paging)?;
    Ok(paging.reply_within(&builds, place_of, |page| {
        let mut view = found.view();
        view["builds"] = page.iter().map(|build| found.build_view(build)).collect();
        view
    }))
}

pub async fn get_v2(app: Shared, Team(team): Team, Id(name): Id) -> Result<Json<Value>, ApiError> {
    Ok(Json(Described::find(&app, &team, &name).await?.view()))
}

pub async fn builds(
    app: Shared,
    Team(team): Team,
    Id(name): Id,
    Params(paging): Params<Paging>,
    Params(query): Params<Vec<(String, String)>>,
) -> Result<Response, ApiError> {
    // A list comes either as repeated keys or joined by commas.
    let matches = |key: &str, own: &[&str]| {
        let mut wanted =
            query.iter().filter(|pair| pair.0 == key).flat_map(|pair| pair.1.split(',')).peekable();
        wanted.peek().is_none() || wanted.any(|value| own.contains(&value))
    };
    let found = Described::find(&app, &team, &name).await?;
    let mut builds = found.builds_after(&paging)?;
    builds.retain(|build| {
        matches("tags", &found.tags_of(build))
            && matches("statuses", json!(build.status).as_str().as_slice())
    });
    Ok(paging.reply(&builds, place_of, |build| found.build_view(build)))
}

pub async fn alias(app: Shared, Team(team): Team, Id(text): Id) -> Result<Json<Value>, ApiError> {
    let name = Name::existing(&text)?;
    let filter = SnapshotFilter {
        name: Some(name.name.clone()),
        tag: name.tag.clone(),
        ..SnapshotFilter::default()
    };
    if app.engine.store.snapshots(&team, &filter, 1).await?.is_empty() {
        let tags = Described::find(&app, &team, &text).await?.tags;
        if name.tag.as_ref().is_some_and(|tag| tags.iter().all(|it| it.tag != *tag)) {
            return Err(name.missing().into());
        }
    }
    Ok(Json(json!({"templateID": name.name, "public": Stock::named(&name.name).is_some()})))
}

/// The one thing that E2B can change is `public`, which stays false here.
pub async fn update(
    app: Shared,
    Team(team): Team,
    Id(name): Id,
    Object(body): Object<Others>,
) -> Result<Json<Value>, ApiError> {
    body.refuse_any_in_use("")?;
    let name = Name::existing(&name)?;
    let template =
        app.engine.store.user_template(&team, &name.name).await?.ok_or_else(|| name.missing())?;
    Ok(Json(json!({"names": [template.name]})))
}

pub async fn delete(app: Shared, Team(team): Team, Id(name): Id) -> Result<StatusCode, ApiError> {
    app.engine.delete_name(&team, &Name::existing(&name)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn prepare(app: Shared, Team(team): Team, Id(name): Id) -> Result<StatusCode, ApiError> {
    app.engine.prepare_template(&team, &Name::existing(&name)?).await?;
    Ok(StatusCode::NO_CONTENT)
}
