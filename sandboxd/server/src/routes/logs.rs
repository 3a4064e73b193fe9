//! A sandbox's log: its start and its end, and while it runs, the commands in between.

use std::collections::BTreeMap;

use axum::Json;
use guest_protocol::JournalEntry;
use jiff::Timestamp;
use sandboxd_api::{Direction, Level, LogEntry, LogFilter, LogLine, Logs, LogsV1};
use sandboxd_common::Error;
use serde_json::json;

use super::views;
use crate::extract::{Caller, Id, Params, Shared};
use crate::reply::Result;

const MAX_ENTRIES: usize = 1000;

pub async fn v1(
    app: Shared,
    caller: Caller,
    Id(id): Id,
    Params(filter): Params<LogFilter>,
) -> Result<Json<LogsV1>> {
    let log_entries = select(&filter, entries(&app, &caller, &id).await?);
    let line = |entry: &LogEntry| {
        let mut line = json!(entry.fields);
        (line["level"], line["message"]) = (json!(entry.level), json!(entry.message));
        LogLine { timestamp: entry.timestamp, line: line.to_string() }
    };
    Ok(Json(LogsV1 { logs: log_entries.iter().map(line).collect(), log_entries }))
}

pub async fn v2(
    app: Shared,
    caller: Caller,
    Id(id): Id,
    Params(filter): Params<LogFilter>,
) -> Result<Json<Logs>> {
    Ok(Json(Logs { logs: select(&filter, entries(&app, &caller, &id).await?) }))
}

async fn entries(app: &Shared, caller: &Caller, id: &str) -> Result<Vec<JournalEntry>> {
    // Commands may have passwords in them.
    caller.refuse_read_only()?;
    let team = &caller.team;
    let Some(record) = app.store.sandbox(id).await?.filter(|record| record.team == *team) else {
        return Err(Error::NotFound(app.sandboxes.explain_missing(Some(team), id).await).into());
    };
    let entry = |time: Timestamp, message| JournalEntry {
        unix_millis: time.as_millisecond(),
        level: guest_protocol::Level::Info,
        message,
        fields: BTreeMap::from([("template".into(), record.template_id.clone())]),
    };
    let mut entries = vec![entry(record.started_at, "sandbox started".into())];
    if let Some(guest) = app.sandboxes.find(id).and_then(|sandbox| sandbox.guest()) {
        entries.extend(guest.journal(&app.limiter.room_for_reports(team)).await?);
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

fn select(filter: &LogFilter, mut entries: Vec<JournalEntry>) -> Vec<LogEntry> {
    let backward = filter.direction == Some(Direction::Backward);
    entries.retain(|entry| {
        let is_past = |at| if backward { entry.unix_millis <= at } else { entry.unix_millis >= at };
        filter.cursor.is_none_or(is_past)
            && filter.level.is_none_or(|least| level(entry) >= least)
            && filter.search.as_ref().is_none_or(|text| entry.message.contains(text))
    });
    if backward {
        entries.reverse();
    }
    entries.truncate(filter.limit.unwrap_or(MAX_ENTRIES).min(MAX_ENTRIES));
    entries.into_iter().map(view).collect()
}

fn level(entry: &JournalEntry) -> Level {
    views::level(entry.level as u8)
}

fn view(entry: JournalEntry) -> LogEntry {
    LogEntry {
        timestamp: Timestamp::from_millisecond(entry.unix_millis).unwrap_or_default(),
        level: level(&entry),
        message: entry.message,
        fields: entry.fields,
    }
}
