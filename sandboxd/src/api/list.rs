//! `GET /sandboxes` and `GET /v2/sandboxes`.

use axum::Json;
use axum::response::{AppendHeaders, IntoResponse};
use base64::Engine as _;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use sandboxd_engine::Engine;
use sandboxd_store::{Cursor, Filter, SandboxRecord};
use serde::Deserialize;

use super::extract::{Params, Team};
use super::views::Listed;
use super::{ApiError, Shared};

const MAX_PAGE: usize = 100;

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Order {
    Asc,
    Desc,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ListParams {
    metadata: Option<String>,
    state: Option<String>,
    template: Option<String>,
    started_after: Option<Timestamp>,
    order: Option<Order>,
    limit: Option<usize>,
    next_token: Option<String>,
}

/// The old route has no pages.
pub async fn v1(
    app: Shared,
    Team(team): Team,
    Params(params): Params<ListParams>,
) -> Result<Json<Vec<Listed>>, ApiError> {
    let records = app.engine.store.running(&team, &params.filter()?, usize::MAX).await?;
    Ok(Json(records.iter().map(Listed::of).collect()))
}

pub async fn v2(
    app: Shared,
    Team(team): Team,
    Params(params): Params<ListParams>,
) -> Result<impl IntoResponse, ApiError> {
    let (filter, limit) = (params.filter()?, params.limit.unwrap_or(MAX_PAGE));
    if !(1..=MAX_PAGE).contains(&limit) {
        return Err(ApiError::bad_request(format!("limit must be from 1 to {MAX_PAGE}")));
    }
    // One more than a page tells whether there is another.
    let wanted = if params.wants_running()? { limit + 1 } else { 0 };
    let mut records = app.engine.store.running(&team, &filter, wanted).await?;
    let next = (records.len() > limit).then(|| ("x-next-token", token(&records[limit - 1])));
    records.truncate(limit);
    Ok((AppendHeaders(next), Json(records.iter().map(Listed::of).collect::<Vec<_>>())))
}

impl ListParams {
    fn filter(&self) -> Result<Filter, ApiError> {
        let token = self.next_token.as_deref().filter(|token| !token.is_empty());
        let foreign = || ApiError::bad_request("nextToken is not one that this server gave");
        Ok(Filter {
            template_id: self.template.as_deref().map(|name| Engine::template_id(name).to_owned()),
            started_after: self.started_after,
            metadata: metadata_pairs(self.metadata.as_deref().unwrap_or_default()),
            oldest_first: matches!(self.order, Some(Order::Asc)),
            after: token.map(|token| cursor(token).ok_or_else(foreign)).transpose()?,
        })
    }

    fn wants_running(&self) -> Result<bool, ApiError> {
        let states: Vec<_> = self
            .state
            .iter()
            .flat_map(|list| list.split(','))
            .filter(|state| !state.is_empty())
            .collect();
        match states.iter().find(|state| !matches!(**state, "running" | "paused")) {
            Some(state) => {
                Err(ApiError::bad_request(format!("state is running or paused, not '{state}'")))
            }
            None => Ok(states.is_empty() || states.contains(&"running")),
        }
    }
}

/// The filter is a form of its own, whose keys and values clients have encoded once more.
fn metadata_pairs(form: &str) -> Vec<(String, String)> {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    form_urlencoded::parse(form.as_bytes())
        .map(|(key, value)| (decode(&key), decode(&value)))
        .collect()
}

fn token(last: &SandboxRecord) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(format!("{} {}", last.started_at, last.id))
}

fn cursor(token: &str) -> Option<Cursor> {
    let text = String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(token).ok()?).ok()?;
    let (time, id) = text.split_once(' ')?;
    Some(Cursor { started_at: time.parse().ok()?, id: id.to_owned() })
}
