//! `GET /sandboxes` and `GET /v2/sandboxes`.

use std::marker::PhantomData;

use axum::Json;
use axum::body::Body;
use axum::http::header;
use axum::response::IntoResponse;
use futures_util::stream;
use percent_encoding::percent_decode_str;
use sandboxd_api::{ListedSandbox, Paging, SandboxFilter, SortOrder};
use sandboxd_artifacts::Name;
use sandboxd_store::{Cursor, Filter, TeamId};

use super::durable::Durable;
use super::paging::{self, Window};
use super::views;
use crate::error::ApiError;
use crate::extract::{Params, Shared, Team};
use crate::reply::{Page, Relayed, Result};

/// How many sandboxes the old route reads and sends at a time.
const V1_BATCH: usize = 100;

/// The old route has no pages, and no paused sandboxes. Its answer may be large, so it is streamed.
pub async fn v1(
    app: Shared,
    Team(team): Team,
    Params(params): Params<SandboxFilter>,
) -> Result<Relayed<Json<Vec<ListedSandbox>>>> {
    let filter = Filter { is_paused: Some(false), ..filter(&params)? };
    let first = page(&app, &team, &filter, V1_BATCH).await?;
    let chunks = stream::try_unfold(Some((first, b'[')), move |state| {
        let (app, team, filter) = (app.clone(), team.clone(), filter.clone());
        async move {
            let Some(((listed, after), opening)) = state else {
                return Ok::<_, axum::BoxError>(None);
            };
            let mut json = serde_json::to_vec(&listed)?;
            json[0] = if listed.is_empty() && opening == b',' { b' ' } else { opening };
            if after.is_none() {
                return Ok(Some((json, None)));
            }
            json.pop();
            let next = page(&app, &team, &Filter { after, ..filter }, V1_BATCH).await;
            let next = next.map_err(|error| error.body().message)?;
            Ok(Some((json, Some((next, b',')))))
        }
    });
    let response = ([(header::CONTENT_TYPE, "application/json")], Body::from_stream(chunks));
    Ok(Relayed(response.into_response(), PhantomData))
}

pub async fn v2(
    app: Shared,
    Team(team): Team,
    Params(params): Params<SandboxFilter>,
    Params(paging): Params<Paging>,
) -> Result<Page<Vec<ListedSandbox>>> {
    let window = Window::of(paging)?;
    let filter = Filter { after: window.after.clone(), ..filter(&params)? };
    let (body, next) = page(&app, &team, &filter, window.limit as usize).await?;
    Ok(Page { body, next_token: next.as_ref().map(paging::encode) })
}

/// Also returns where the next page begins, if there is one.
async fn page(
    app: &Shared,
    team: &TeamId,
    filter: &Filter,
    limit: usize,
) -> Result<(Vec<ListedSandbox>, Option<Cursor>)> {
    let found = app.store.sandboxes(team, filter, limit).await?;
    let durable = Durable::among_sandboxes(app, &found.records).await?;
    Ok((found.records.iter().map(|record| views::listed(record, &durable)).collect(), found.next))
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
