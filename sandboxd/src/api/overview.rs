//! All that the dashboard and `sandboxd top` show, in one answer.

use std::collections::HashMap;

use axum::Json;
use axum::http::request::Parts;
use futures_util::{StreamExt, stream};
use sandboxd_store::{Filter, SandboxRecord};
use serde_json::{Value, json};

use super::durable::Durable;
use super::extract::Team;
use super::views::Listed;
use super::{ApiError, Shared};
use crate::cluster::ask_team_nodes;

const MAX_STARTS: u32 = 500;
/// Each walks a VMM's page tables.
const MEASURED_AT_ONCE: usize = 2;

pub async fn get(app: Shared, Team(team): Team, parts: Parts) -> Result<Json<Value>, ApiError> {
    let store = &app.engine.store;
    let filter = Filter { oldest_first: true, ..Filter::default() };
    let records = store.sandboxes(&team, &filter, usize::MAX).await?;
    let durable = Durable::among_sandboxes(&app, &records).await?;
    let views = stream::iter(records).map(|record| view(&app, record, &durable));
    let (mut views, others): (Vec<_>, _) = tokio::join!(
        views.buffered(MEASURED_AT_ONCE).collect(),
        ask_team_nodes(&app, &team, &parts)
    );
    // Only its own node can measure a sandbox.
    let others = others?;
    let theirs = others.iter().filter_map(|it| it["sandboxes"].as_array()).flatten();
    let measured: HashMap<_, _> =
        theirs.filter(|it| !it["usage"].is_null()).map(|it| (&it["sandboxID"], it)).collect();
    for view in &mut views {
        if let Some(&theirs) = measured.get(&view["sandboxID"]) {
            *view = theirs.clone();
        }
    }
    let starts = store.latest_starts(&team, MAX_STARTS).await?;
    let starts = starts.iter().map(|it| json!({"at": it.at, "kind": it.kind, "millis": it.millis}));
    let hypervisor = app.engine.hypervisor();
    Ok(Json(json!({
        "runtime": {"name": hypervisor.name, "emulated": hypervisor.is_emulated(), "isolation": hypervisor.isolation()},
        "sandboxes": views,
        "starts": starts.collect::<Vec<_>>(),
    })))
}

async fn view(app: &Shared, record: SandboxRecord, durable: &Durable) -> Value {
    let live = app.engine.find(&record.id).and_then(|sandbox| sandbox.live());
    // It may end while it is measured.
    let usage = async {
        let live = live.as_ref()?;
        let mut usage = json!(live.memory().await.ok()?);
        usage["cpuSeconds"] = live.cpu_time().ok()?.as_secs_f64().into();
        Some(usage)
    };
    let mut view = json!(Listed::of(&record, durable));
    view["usage"] = json!(usage.await);
    view["usesBrowser"] = live.is_some_and(|live| live.browser.is_seated()).into();
    view
}
