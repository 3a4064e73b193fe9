//! The record of what has happened, and the sandboxes that have ended.

use axum::Json;
use axum::http::Uri;
use sandboxd_api::{self as api, EventKey, EventWindow, Paging, SandboxRun, SortOrder};
use sandboxd_common::Error;
use sandboxd_events::{kind, summary};
use sandboxd_store::{Cursor, Event, EventFilter, TeamId};
use serde::de::DeserializeOwned;

use super::paging::{Window, encode};
use crate::app::App;
use crate::error::ApiError;
use crate::extract::{Caller, Id, Params, Shared, Team};
use crate::reply::{Page, Result};

const E2B_PAGE: u32 = 10;
const MAX_OFFSET: u32 = 100_000;

pub async fn list(
    app: Shared,
    caller: Caller,
    Params(asked): Params<api::EventFilter>,
    Params(paging): Params<Paging>,
) -> Result<Page<Vec<api::Event>>> {
    let mut filter = of_types(&caller, asked.types.iter().map(String::as_str), &kind::CATEGORIES)?;
    (filter.sandbox_id, filter.since) = (asked.sandbox, asked.since);
    filter.is_ascending = asked.order != Some(SortOrder::Desc);
    page(&app, &caller.team, filter, paging, view).await
}

pub async fn of_team(
    app: Shared,
    caller: Caller,
    Params(window): Params<EventWindow>,
    uri: Uri,
) -> Result<Json<Vec<api::Event>>> {
    as_e2b(&app, &caller, None, window, &uri).await
}

pub async fn of_sandbox(
    app: Shared,
    caller: Caller,
    Id(id): Id,
    Params(window): Params<EventWindow>,
    uri: Uri,
) -> Result<Json<Vec<api::Event>>> {
    as_e2b(&app, &caller, Some(id), window, &uri).await
}

async fn as_e2b(
    app: &App,
    caller: &Caller,
    sandbox_id: Option<String>,
    window: EventWindow,
    uri: &Uri,
) -> Result<Json<Vec<api::Event>>> {
    let pairs = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
    let types: Vec<_> = pairs.filter(|(name, _)| name == "types").map(|(_, it)| it).collect();
    let filter = EventFilter {
        sandbox_id,
        is_ascending: window.order_asc == Some(true),
        offset: window.offset.unwrap_or(0),
        ..of_types(caller, types.iter().map(|it| &**it), &[kind::LIFECYCLE])?
    };
    if filter.offset > MAX_OFFSET {
        return Err(ApiError::bad_request(format!("offset may be at most {MAX_OFFSET}")));
    }
    let paging = Paging { limit: Some(window.limit.unwrap_or(E2B_PAGE)), next_token: None };
    Ok(Json(page(app, &caller.team, filter, paging, view).await?.body))
}

pub async fn ended(
    app: Shared,
    Team(team): Team,
    Params(paging): Params<Paging>,
) -> Result<Page<Vec<SandboxRun>>> {
    let filter = EventFilter { kinds: vec![kind::KILLED.into()], ..EventFilter::default() };
    page(&app, &team, filter, paging, run).await
}

pub async fn record(app: Shared, Team(team): Team, Id(id): Id) -> Result<Json<SandboxRun>> {
    let kinds = [kind::CREATED, kind::KILLED].map(Into::into).into();
    let filter = EventFilter { sandbox_id: Some(id.clone()), kinds, ..EventFilter::default() };
    let missing = || Error::NotFound(format!("there is no record of a sandbox '{id}'"));
    Ok(Json(run(find(&app, &team, &filter, 1).await?.0.first().ok_or_else(missing)?)))
}

/// This node's latest events are among them. Another node's may take a quarter of a second.
pub async fn find(
    app: &App,
    team: &TeamId,
    filter: &EventFilter,
    limit: u32,
) -> Result<(Vec<Event>, bool)> {
    // On a full disk, what has been written can still be read.
    let _ = app.events.flush().await;
    Ok(app.store.events(team, filter, limit).await?)
}

async fn page<T>(
    app: &App,
    team: &TeamId,
    mut filter: EventFilter,
    paging: Paging,
    view: fn(&Event) -> T,
) -> Result<Page<Vec<T>>> {
    let window = Window::of(paging)?;
    filter.after = window.after;
    let (found, has_more) = find(app, team, &filter, window.limit).await?;
    let last = found.last().filter(|_| has_more);
    let next_token = last.map(|it| encode(&Cursor { started_at: it.at, id: it.id.clone() }));
    Ok(Page { body: found.iter().map(view).collect(), next_token })
}

/// Each of the lists has types and categories, with commas between them.
fn of_types<'a>(
    caller: &Caller,
    lists: impl Iterator<Item = &'a str>,
    usual: &[&str],
) -> Result<EventFilter> {
    let mut filter = EventFilter::default();
    let words = lists.flat_map(|list| list.split(',')).map(|it| it.trim().to_ascii_lowercase());
    for word in std::collections::BTreeSet::from_iter(words.filter(|it| !it.is_empty())) {
        if word == kind::COMMAND || Event::category_of(&word) == kind::COMMAND {
            caller.refuse_read_only()?;
        }
        match (kind::CATEGORIES.contains(&&*word), kind::ALL.contains(&&*word)) {
            (true, _) => filter.categories.push(word),
            (_, true) => filter.kinds.push(word),
            _ => {
                return Err(ApiError::bad_request(format!(
                    "'{word}' is no type of event, such as {}, and none of the categories {}",
                    kind::CREATED,
                    kind::CATEGORIES.join(", ")
                )));
            }
        }
    }
    if filter.categories.is_empty() && filter.kinds.is_empty() {
        let open = usual.iter().filter(|&&it| it != kind::COMMAND || !caller.key.is_read_only);
        filter.categories = open.map(|&it| it.into()).collect();
    }
    Ok(filter)
}

fn view(event: &Event) -> api::Event {
    let details = event.details.clone();
    api::Event {
        id: event.id.clone(),
        version: "v2".into(),
        kind: event.kind.clone(),
        timestamp: event.at,
        event_category: event.category().into(),
        event_data: details.data,
        sandbox_id: event.sandbox_id.clone(),
        sandbox_execution_id: event.sandbox_id.clone(),
        sandbox_template_id: details.template_id,
        sandbox_build_id: details.build_id,
        sandbox_team_id: event.team.as_str().into(),
        key: details.key.map(|key| EventKey { id: key.id, name: key.name }),
        summary: summary(event),
    }
}

pub fn field<T: DeserializeOwned + Default>(event: &Event, name: &str) -> T {
    T::deserialize(&event.details.data[name]).unwrap_or_default()
}

/// From the event of its creation or of its end.
fn run(event: &Event) -> SandboxRun {
    SandboxRun {
        sandbox_id: event.sandbox_id.clone(),
        template_id: event.details.template_id.clone(),
        started_at: field(event, "started_at"),
        stopped_at: (event.kind == kind::KILLED).then_some(event.at),
        reason: field(event, "reason"),
        cpu_count: field(event, "vcpu_count"),
        memory_mb: field(event, "memory_mb"),
        disk_size_mb: field(event, "disk_mb"),
        metadata: field(event, "sandbox_metadata"),
        retention_expired: false,
        events_retention_expired: false,
    }
}
