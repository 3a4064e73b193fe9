//! `GET /sandboxes` and `GET /v2/sandboxes`.

use axum::Json;
use axum::response::Response;
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use sandboxd_engine::Engine;
use sandboxd_store::{Cursor, Filter};
use serde::Deserialize;

use super::durable::Durable;
use super::extract::{Params, Team};
use super::paging::Paging;
use super::views::Listed;
use super::{ApiError, Shared};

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
}

/// The old route has no pages, and no paused sandboxes.
pub async fn v1(
    app: Shared,
    Team(team): Team,
    Params(params): Params<ListParams>,
) -> Result<Json<Vec<Listed>>, ApiError> {
    let filter = Filter { is_paused: Some(false), ..params.filter()? };
    let records = app.engine.store.sandboxes(&team, &filter, usize::MAX).await?;
    let durable = Durable::among_sandboxes(&app, &records).await?;
    Ok(Json(records.iter().map(|record| Listed::of(record, &durable)).collect()))
}

pub async fn v2(
    app: Shared,
    Team(team): Team,
    Params(params): Params<ListParams>,
    Params(paging): Params<Paging>,
) -> Result<Response, ApiError> {
    let filter = Filter { after: paging.after()?, ..params.filter()? };
    let found = app.engine.store.sandboxes(&team, &filter, paging.wanted()? as usize).await?;
    let durable = Durable::among_sandboxes(&app, &found).await?;
    Ok(paging.reply(
        &found,
        |last| Cursor { started_at: last.started_at, id: last.id.clone() },
        |record| Listed::of(record, &durable),
    ))
}

impl ListParams {
    fn filter(&self) -> Result<Filter, ApiError> {
        Ok(Filter {
            template_id: self.template.as_deref().map(Engine::template_id),
            started_after: self.started_after,
            metadata: metadata_pairs(self.metadata.as_deref().unwrap_or_default()),
            is_paused: self.is_paused()?,
            oldest_first: matches!(self.order, Some(Order::Asc)),
            after: None,
        })
    }

    fn is_paused(&self) -> Result<Option<bool>, ApiError> {
        let states: Vec<_> = self
            .state
            .iter()
            .flat_map(|list| list.split(','))
            .filter(|state| !state.is_empty())
            .collect();
        if let Some(state) = states.iter().find(|state| !matches!(**state, "running" | "paused")) {
            return Err(ApiError::bad_request(format!(
                "state is running or paused, not '{state}'"
            )));
        }
        let (running, paused) = (states.contains(&"running"), states.contains(&"paused"));
        Ok((running != paused).then_some(paused))
    }
}

/// The filter is a form of its own, whose keys and values clients have encoded once more.
fn metadata_pairs(form: &str) -> Vec<(String, String)> {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    form_urlencoded::parse(form.as_bytes())
        .map(|(key, value)| (decode(&key), decode(&value)))
        .collect()
}
