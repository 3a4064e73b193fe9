//! A sandbox's log: its start, its pauses and its end, and the commands in between.

use std::collections::BTreeMap;

use axum::Json;
use guest_protocol::JournalEntry;
use jiff::Timestamp;
use sandboxd_api::{Direction, Level, LogEntry, LogFilter, LogLine, Logs, LogsV1};
use sandboxd_common::Error;
use serde_json::json;

use sandboxd_events::kind;
use sandboxd_store::{Event, EventFilter, SandboxRecord};

use super::events::{self, field};
use super::views;
use crate::extract::{Caller, Id, Params, Shared};
use crate::reply::Result;

const MAX_ENTRIES: usize = 1000;
const MAX_EVENTS: u32 = 1000;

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
    let record = app.store.sandbox(id).await?.filter(|record| record.team == *team);
    let guest = app.sandboxes.find(id).and_then(|it| it.guest()).filter(|_| record.is_some());
    // A guest's own journal also has what it has done unasked, and goes with it.
    let mut kinds = vec![kind::CREATED, kind::PAUSED, kind::RESUMED, kind::KILLED];
    kinds.extend([kind::COMMAND_STARTED, kind::COMMAND_EXITED].iter().filter(|_| guest.is_none()));
    let kinds = kinds.into_iter().map(Into::into).collect();
    let filter = EventFilter { sandbox_id: Some(id.into()), kinds, ..EventFilter::default() };
    let mut events = events::find(app, team, &filter, MAX_EVENTS).await?.0;
    events.reverse();
    if let Some(record) = &record {
        complete(&mut events, record);
    }
    let Some(first) = events.first() else {
        return Err(Error::NotFound(app.sandboxes.explain_missing(Some(team), id).await).into());
    };
    // The guest's clock is its own, and may lag ours.
    let (mut latest, mut entries) =
        (first.at.as_millisecond(), Vec::from_iter(events.iter().map(entry)));
    if let Some(guest) = guest {
        for mut entry in guest.journal(&app.limiter.room_for_reports(team)).await? {
            latest = latest.max(entry.unix_millis);
            entry.unix_millis = latest;
            entries.push(entry);
        }
    }
    entries.sort_by_key(|entry| entry.unix_millis);
    Ok(entries)
}

/// Adds what the row says and no event does. Those may have expired, or be on their way.
fn complete(events: &mut Vec<Event>, record: &SandboxRecord) {
    let event = |at, kind, reason: Option<&String>| {
        let mut event = Event::new(&record.team, &record.id, kind, json!({"reason": reason}));
        (event.at, event.details.template_id) = (at, record.template_id.clone());
        event
    };
    if events.iter().all(|it| it.kind != kind::CREATED) {
        let at = record.first_start.as_ref().map_or(record.started_at, |it| it.at);
        events.insert(0, event(at, kind::CREATED, None));
    }
    let paused = record.paused.as_ref().filter(|_| record.seems_paused());
    let paused = paused.map(|it| event(it.at, kind::PAUSED, it.fault.as_ref()));
    let ended = record.ended.as_ref().map(|it| event(it.at, kind::KILLED, Some(&it.reason)));
    let last = events.iter().rfind(|it| it.category() == kind::LIFECYCLE).map(|it| it.kind.clone());
    events.extend(ended.or(paused).filter(|it| Some(&it.kind) != last.as_ref()));
}

/// With the words of the guest's own journal.
fn entry(event: &Event) -> JournalEntry {
    let (pid, code) = (field::<u32>(event, "pid"), field::<i32>(event, "exit_code"));
    let reason =
        field::<Option<String>>(event, "reason").map(|it| format!(": {it}")).unwrap_or_default();
    let mut fields = BTreeMap::from([("pid".into(), pid.to_string())]);
    let message = match &*event.kind {
        kind::CREATED => "sandbox started".into(),
        kind::PAUSED => format!("sandbox paused{reason}"),
        kind::RESUMED => "sandbox resumed".into(),
        kind::KILLED => format!("sandbox ended{reason}"),
        kind::COMMAND_EXITED => format!("process {pid} ended: exit status {code}"),
        _ => {
            fields.insert("command".into(), field(event, "command"));
            format!("process {pid} started")
        }
    };
    if event.category() == kind::LIFECYCLE {
        fields = [("template".into(), event.details.template_id.clone())].into();
    }
    let level = if code == 0 { guest_protocol::Level::Info } else { guest_protocol::Level::Warn };
    JournalEntry { unix_millis: event.at.as_millisecond(), level, message, fields }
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
