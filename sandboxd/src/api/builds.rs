//! Asks for a build, starts it and follows it.

use axum::Json;
use axum::http::StatusCode;
use guest_protocol::Level;
use jiff::Timestamp;
use sandboxd_engine::{Name, NewBuild};
use sandboxd_store::{BuildRecord, LogLine, LogQuery, TeamId};
use serde::Deserialize;
use serde_json::{Value, json};

use super::durable::Durable;
use super::extract::{Id, Object, Params, Team};
use super::logs::Direction;
use super::plan::PlanRequest;
use super::unbuilt::Others;
use super::{ApiError, Shared};

const MAX_LINES: u32 = 100;
const LEVELS: [Level; 4] = [Level::Debug, Level::Info, Level::Warn, Level::Error];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    name: Option<String>,
    alias: Option<String>,
    tags: Option<Vec<String>>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    max_cpu_count: Option<u32>,
    #[serde(rename = "maxMemoryMB")]
    max_memory_mb: Option<u32>,
    min_free_disk_mb: Option<u32>,
    #[serde(flatten)]
    others: Others,
}

pub async fn create(
    app: Shared,
    Team(team): Team,
    Object(body): Object<Request>,
) -> Result<(StatusCode, Json<Value>), ApiError> {
    body.others.refuse_any_in_use("")?;
    let new = NewBuild {
        name: body
            .name
            .or(body.alias)
            .ok_or_else(|| ApiError::bad_request("a template needs a name"))?
            .parse()?,
        tags: body.tags.unwrap_or_default(),
        cpus: body.cpu_count,
        memory_mib: body.memory_mb,
        most_cpus: body.max_cpu_count,
        most_memory_mib: body.max_memory_mb,
        free_disk_mib: body.min_free_disk_mb,
    };
    let BuildRecord { id, name, tags, .. } = app.engine.new_build(&team, new).await?;
    let view = json!({
        "templateID": name,
        "buildID": id,
        "public": false,
        "names": [name],
        "aliases": [name],
        "tags": tags,
    });
    Ok((StatusCode::ACCEPTED, Json(view)))
}

pub async fn start(
    app: Shared,
    Team(team): Team,
    Id(path): Id<(String, String)>,
    Object(body): Object<PlanRequest>,
) -> Result<StatusCode, ApiError> {
    app.engine.start_build(find(&app, &team, path).await?, body.into_plan()?).await?;
    Ok(StatusCode::ACCEPTED)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Window {
    logs_offset: Option<u32>,
    /// In Unix milliseconds.
    cursor: Option<i64>,
    direction: Option<Direction>,
    limit: Option<u32>,
    level: Option<Level>,
}

impl Window {
    async fn lines(&self, app: &Shared, build: &BuildRecord) -> Result<Vec<LogLine>, ApiError> {
        let from = self.cursor.map(Timestamp::from_millisecond).transpose();
        let query = LogQuery {
            least_level: self.level.map_or(0, |level| level as u8),
            from: from
                .map_err(|_| ApiError::bad_request("cursor is not a time in Unix milliseconds"))?,
            is_backward: self.direction == Some(Direction::Backward),
            offset: self.logs_offset.unwrap_or(0),
            limit: self.limit.unwrap_or(MAX_LINES).min(MAX_LINES),
        };
        Ok(app.engine.store.log_lines(&build.id, query).await?)
    }
}

pub async fn status(
    app: Shared,
    Team(team): Team,
    Id(path): Id<(String, String)>,
    Params(window): Params<Window>,
) -> Result<Json<Value>, ApiError> {
    // In this order, a build that has ended comes with all its lines.
    let build = find(&app, &team, path).await?;
    let lines = window.lines(&app, &build).await?;
    let mut view = json!({
        "templateID": build.name,
        "buildID": build.id,
        "status": build.status,
        "logs": lines.iter().map(|line| &line.message).collect::<Vec<_>>(),
        "logEntries": entries(&lines),
    });
    let folder = build.folder.as_deref();
    if let Some(is_durable) = Durable::among(&app, Vec::from_iter(folder)).await?.has(folder) {
        view["durable"] = is_durable.into();
    }
    if let Some(message) = build.reason {
        view["reason"] = json!({
            "message": message,
            "step": build.failed_step.unwrap_or("base".into()),
            "logEntries": [],
        });
    }
    Ok(Json(view))
}

pub async fn logs(
    app: Shared,
    Team(team): Team,
    Id(path): Id<(String, String)>,
    Params(window): Params<Window>,
) -> Result<Json<Value>, ApiError> {
    let build = find(&app, &team, path).await?;
    Ok(Json(json!({"logs": entries(&window.lines(&app, &build).await?)})))
}

pub async fn empty_cache(app: Shared, Team(team): Team) -> Result<StatusCode, ApiError> {
    app.engine.empty_cache(&team).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn find(
    app: &Shared,
    team: &TeamId,
    (template, id): (String, String),
) -> Result<BuildRecord, ApiError> {
    let found = app.engine.store.build(team, &Name::existing(&template)?.name, &id).await?;
    found.ok_or_else(|| {
        ApiError::new(
            StatusCode::NOT_FOUND,
            format!("the build {id} of '{template}' was not found"),
        )
    })
}

fn entries(lines: &[LogLine]) -> Value {
    let entry = |line: &LogLine| {
        json!({
            "timestamp": line.at,
            "level": LEVELS.get(usize::from(line.level)),
            "step": line.step,
            "message": line.message,
        })
    };
    lines.iter().map(entry).collect()
}
