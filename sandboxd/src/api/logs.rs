//! A sandbox's log: its start and its end, and while it runs, the commands in between.

use std::collections::BTreeMap;

use axum::Json;
use guest_protocol::{JournalEntry, Level};
use jiff::Timestamp;
use sandboxd_engine::Error;
use sandboxd_store::TeamId;
use serde::Deserialize;
use serde_json::{Value, json};

use super::extract::{Id, Params, Team};
use super::{ApiError, Shared};

const MAX_ENTRIES: usize = 1000;

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    #[default]
    Forward,
    Backward,
}

#[derive(Deserialize)]
pub struct LogParams {
    /// In Unix milliseconds. The old route calls it `start`.
    #[serde(alias = "start")]
    cursor: Option<i64>,
    limit: Option<usize>,
    #[serde(default)]
    direction: Direction,
    /// The least that is shown.
    level: Option<Level>,
    search: Option<String>,
}

pub async fn v1(
    app: Shared,
    Team(team): Team,
    Id(id): Id,
    Params(params): Params<LogParams>,
) -> Result<Json<Value>, ApiError> {
    let entries = params.select(entries(&app, &team, &id).await?);
    // The old form is one JSON object to a line, which E2B's CLI parses.
    let line = |entry: &JournalEntry| {
        let mut line = json!(entry.fields);
        (line["level"], line["message"]) = (json!(entry.level), json!(entry.message));
        json!({"timestamp": time(entry), "line": line.to_string()})
    };
    let (logs, views): (Vec<_>, Vec<_>) =
        entries.iter().map(|entry| (line(entry), view(entry))).unzip();
    Ok(Json(json!({"logs": logs, "logEntries": views})))
}

pub async fn v2(
    app: Shared,
    Team(team): Team,
    Id(id): Id,
    Params(params): Params<LogParams>,
) -> Result<Json<Value>, ApiError> {
    let entries = params.select(entries(&app, &team, &id).await?);
    Ok(Json(json!({"logs": entries.iter().map(view).collect::<Vec<_>>()})))
}

async fn entries(app: &Shared, team: &TeamId, id: &str) -> Result<Vec<JournalEntry>, Error> {
    let Some(record) = app.engine.store.sandbox(id).await?.filter(|record| record.team == *team)
    else {
        return Err(Error::NotFound(app.engine.explain_missing(Some(team), id).await));
    };
    let entry = |time: Timestamp, message| JournalEntry {
        unix_millis: time.as_millisecond(),
        level: Level::Info,
        message,
        fields: BTreeMap::from([("template".into(), record.template_id.clone())]),
    };
    let mut entries = vec![entry(record.started_at, "sandbox started".into())];
    if let Some(live) = app.engine.find(id).and_then(|sandbox| sandbox.live()) {
        entries.extend(live.journal().await?);
    }
    entries.extend(record.paused.as_ref().map(|paused| {
        let fault = paused.fault.as_ref().map(|fault| format!(": {fault}"));
        entry(paused.at, format!("sandbox paused{}", fault.unwrap_or_default()))
    }));
    entries.extend(
        record
            .ended
            .as_ref()
            .map(|ended| entry(ended.at, format!("sandbox ended: {}", ended.reason))),
    );
    // The guest's clock is its own, and may lag ours.
    let mut latest = i64::MIN;
    for entry in &mut entries {
        latest = latest.max(entry.unix_millis);
        entry.unix_millis = latest;
    }
    Ok(entries)
}

impl LogParams {
    fn select(&self, mut entries: Vec<JournalEntry>) -> Vec<JournalEntry> {
        let backward = self.direction == Direction::Backward;
        entries.retain(|entry| {
            self.cursor.is_none_or(|at| {
                if backward { entry.unix_millis <= at } else { entry.unix_millis >= at }
            }) && self.level.is_none_or(|least| entry.level >= least)
                && self.search.as_ref().is_none_or(|text| entry.message.contains(text))
        });
        if backward {
            entries.reverse();
        }
        entries.truncate(self.limit.unwrap_or(MAX_ENTRIES).min(MAX_ENTRIES));
        entries
    }
}

fn time(entry: &JournalEntry) -> Timestamp {
    Timestamp::from_millisecond(entry.unix_millis).unwrap_or_default()
}

fn view(entry: &JournalEntry) -> Value {
    json!({
        "timestamp": time(entry),
        "level": entry.level,
        "message": entry.message,
        "fields": entry.fields,
    })
}
