//! Asks for a build, starts it and follows it.

use axum::Json;
use axum::http::{HeaderMap, StatusCode};
use jiff::Timestamp;
use sandboxd_api::{
    AcceptedBuild, BuildFailure, BuildLogEntry, BuildLogFilter, BuildLogs, BuildPlan,
    BuildProgress, Direction,
};
use sandboxd_artifacts::Name;
use sandboxd_builder::NewBuild;
use sandboxd_store::{BuildRecord, LogLine, LogQuery, TeamId};
use sandboxd_templates::Resize;

use super::durable::Durable;
use super::{build_plan, views};
use crate::error::{ApiError, refuse_unknown};
use crate::extract::{Id, Object, Params, Shared, Team};
use crate::reply::{Empty, JsonWith, NoContent, Result};

const MAX_LINES: u32 = 100;

pub async fn create(
    app: Shared,
    Team(team): Team,
    Object(body): Object<sandboxd_api::NewBuild>,
) -> Result<JsonWith<202, AcceptedBuild>> {
    refuse_unknown(&body.unknown, "")?;
    let new = NewBuild {
        name: body
            .name
            .or(body.alias)
            .ok_or_else(|| ApiError::bad_request("a template needs a name"))?
            .parse()?,
        tags: body.tags.unwrap_or_default(),
        size: Resize {
            cpus: body.cpu_count,
            memory_mib: body.memory_mb,
            disk_mib: body.disk_size_mb,
        },
        largest: Resize {
            cpus: body.max_cpu_count,
            memory_mib: body.max_memory_mb,
            disk_mib: None,
        },
        free_disk_mib: body.min_free_disk_mb,
    };
    let BuildRecord { id, name, tags, .. } = app.builds.add(&team, new).await?;
    Ok(JsonWith(AcceptedBuild {
        build_id: id,
        public: false,
        names: vec![name.clone()],
        aliases: vec![name.clone()],
        template_id: name,
        tags,
    }))
}

pub async fn start(
    app: Shared,
    Team(team): Team,
    Id(path): Id<(String, String)>,
    headers: HeaderMap,
    Object(body): Object<BuildPlan>,
) -> Result<Empty<202>> {
    // Each of E2B's SDKs, and its CLI, sends this.
    let is_e2b = headers.get("publisher").is_some_and(|name| name == "e2b");
    app.builds.start(find(&app, &team, path).await?, build_plan::parse(body, is_e2b)?).await?;
    Ok(Empty)
}

pub async fn status(
    app: Shared,
    Team(team): Team,
    Id(path): Id<(String, String)>,
    Params(filter): Params<BuildLogFilter>,
) -> Result<Json<BuildProgress>> {
    // The status is read before the log, so that a build that has ended comes with all its lines.
    let build = find(&app, &team, path).await?;
    let log_entries = log(&app, &build, &filter).await?;
    let folder = build.folder.as_deref();
    Ok(Json(BuildProgress {
        durable: Durable::among(&app, Vec::from_iter(folder)).await?.has(folder),
        template_id: build.name,
        build_id: build.id,
        status: views::build_status(build.status),
        logs: log_entries.iter().map(|entry| entry.message.clone()).collect(),
        log_entries,
        reason: build.reason.map(|message| BuildFailure {
            message,
            step: build.failed_step.unwrap_or("base".into()),
            log_entries: Vec::new(),
        }),
    }))
}

pub async fn logs(
    app: Shared,
    Team(team): Team,
    Id(path): Id<(String, String)>,
    Params(filter): Params<BuildLogFilter>,
) -> Result<Json<BuildLogs>> {
    let build = find(&app, &team, path).await?;
    Ok(Json(BuildLogs { logs: log(&app, &build, &filter).await? }))
}

pub async fn empty_cache(app: Shared, Team(team): Team) -> Result<NoContent> {
    app.builds.cache().empty(&team).await?;
    Ok(Empty)
}

async fn find(
    app: &Shared,
    team: &TeamId,
    (template, id): (String, String),
) -> Result<BuildRecord> {
    let found = app.store.build(team, &Name::existing(&template)?.name, &id).await?;
    found.ok_or_else(|| {
        ApiError::new(
            StatusCode::NOT_FOUND,
            format!("the build {id} of '{template}' was not found"),
        )
    })
}

async fn log(
    app: &Shared,
    build: &BuildRecord,
    filter: &BuildLogFilter,
) -> Result<Vec<BuildLogEntry>> {
    let from = filter.cursor.map(Timestamp::from_millisecond).transpose();
    let query = LogQuery {
        least_level: filter.level.map_or(0, |level| level as u8),
        from: from
            .map_err(|_| ApiError::bad_request("cursor is not a time in Unix milliseconds"))?,
        is_backward: filter.direction == Some(Direction::Backward),
        offset: filter.logs_offset.unwrap_or(0),
        limit: filter.limit.unwrap_or(MAX_LINES).min(MAX_LINES),
    };
    let entry = |line: LogLine| BuildLogEntry {
        timestamp: line.at,
        level: views::level(line.level),
        step: line.step,
        message: line.message,
    };
    Ok(app.store.log_lines(&build.id, query).await?.into_iter().map(entry).collect())
}
