//! `GET /sandboxes` and `GET /v2/sandboxes`.

use axum::Json;
use percent_encoding::percent_decode_str;
use sandboxd_api::{ListedSandbox, Paging, SandboxFilter, SortOrder};
use sandboxd_artifacts::Name;
use sandboxd_store::{Cursor, Filter};

use super::durable::Durable;
use super::paging::Window;
use super::views;
use crate::error::ApiError;
use crate::extract::{Params, Shared, Team};
use crate::reply::{Page, Result};

/// The old route has no pages, and no paused sandboxes.
pub async fn v1(
    app: Shared,
    Team(team): Team,
    Params(params): Params<SandboxFilter>,
) -> Result<Json<Vec<ListedSandbox>>> {
    let filter = Filter { is_paused: Some(false), ..filter(&params)? };
    let records = app.store.sandboxes(&team, &filter, usize::MAX).await?;
    let durable = Durable::among_sandboxes(&app, &records).await?;
    Ok(Json(records.iter().map(|record| views::listed(record, &durable)).collect()))
}

pub async fn v2(
    app: Shared,
    Team(team): Team,
    Params(params): Params<SandboxFilter>,
    Params(paging): Params<Paging>,
) -> Result<Page<Vec<ListedSandbox>>> {
    let window = Window::of(paging)?;
    let filter = Filter { after: window.after.clone(), ..filter(&params)? };
    let found = app.store.sandboxes(&team, &filter, window.wanted() as usize).await?;
    let durable = Durable::among_sandboxes(&app, &found).await?;
    Ok(window.page(
        &found,
        |last| Cursor { started_at: last.started_at, id: last.id.clone() },
        |record| views::listed(record, &durable),
    ))
}

fn filter(params: &SandboxFilter) -> Result<Filter> {
    Ok(Filter {
        template_id: params.template.as_deref().map(template_id),
        started_after: params.started_after,
        metadata: metadata_pairs(params.metadata.as_deref().unwrap_or_default()),
        is_paused: is_paused(params)?,
        oldest_first: matches!(params.order, Some(SortOrder::Asc)),
        after: None,
    })
}

/// A sandbox's record has its template's name in a normal form.
fn template_id(name: &str) -> String {
    name.parse().map_or_else(|_| name.to_owned(), |name: Name| name.id())
}

fn is_paused(params: &SandboxFilter) -> Result<Option<bool>> {
    let states: Vec<_> = params
        .state
        .iter()
        .flat_map(|list| list.split(','))
        .filter(|state| !state.is_empty())
        .collect();
    if let Some(state) = states.iter().find(|state| !matches!(**state, "running" | "paused")) {
        return Err(ApiError::bad_request(format!("state is running or paused, not '{state}'")));
    }
    let (running, paused) = (states.contains(&"running"), states.contains(&"paused"));
    Ok((running != paused).then_some(paused))
}

/// The filter is a form of its own, whose keys and values clients have encoded once more.
fn metadata_pairs(form: &str) -> Vec<(String, String)> {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    form_urlencoded::parse(form.as_bytes())
        .map(|(key, value)| (decode(&key), decode(&value)))
        .collect()
}
