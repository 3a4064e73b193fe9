//! All that the dashboard and `sandboxd top` show, in one answer.

use axum::Json;
use futures_util::{StreamExt, stream};
use sandboxd_store::{Filter, SandboxRecord};
use serde_json::{Value, json};

use super::extract::Team;
use super::views::Listed;
use super::{ApiError, Shared};

const MAX_STARTS: u32 = 500;
/// Each walks a VMM's page tables.
const MEASURED_AT_ONCE: usize = 2;

pub async fn get(app: Shared, Team(team): Team) -> Result<Json<Value>, ApiError> {
    let store = &app.engine.store;
    let filter = Filter { oldest_first: true, ..Filter::default() };
    let records = stream::iter(store.sandboxes(&team, &filter, usize::MAX).await?);
    let views = records.map(|record| view(&app, record)).buffered(MEASURED_AT_ONCE);
    let starts = store.latest_starts(&team, MAX_STARTS).await?;
    let starts = starts.iter().map(|it| json!({"at": it.at, "kind": it.kind, "millis": it.millis}));
    let hypervisor = app.engine.hypervisor();
    Ok(Json(json!({
        "runtime": {"name": hypervisor.name, "emulated": hypervisor.is_emulated(), "isolation": hypervisor.isolation()},
        "sandboxes": views.collect::<Vec<_>>().await,
        "starts": starts.collect::<Vec<_>>(),
    })))
}

async fn view(app: &Shared, record: SandboxRecord) -> Value {
    let live = app.engine.find(&record.id).and_then(|sandbox| sandbox.live());
    // It may end while it is measured.
    let usage = async {
        let live = live.as_ref()?;
        let mut usage = json!(live.memory().await.ok()?);
        usage["cpuSeconds"] = live.cpu_time().ok()?.as_secs_f64().into();
        Some(usage)
    };
    let mut view = json!(Listed::of(&record));
    view["usage"] = json!(usage.await);
    view["usesBrowser"] = live.is_some_and(|live| live.browser.is_seated()).into();
    view
}
