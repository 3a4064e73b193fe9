//! All that the dashboard and `sandboxd top` show, in one answer.

use std::collections::HashMap;

use axum::Json;
use axum::http::request::Parts;
use futures_util::{StreamExt, stream};
use sandboxd_api::{MeasuredSandbox, Overview, Runtime, Start, Usage};
use sandboxd_store::{Filter, SandboxRecord};

use super::durable::Durable;
use super::views;
use crate::cluster::relay::ask_team_nodes;
use crate::extract::{Shared, Team};
use crate::reply::Result;

const MAX_STARTS: u32 = 500;
/// Each walks a VMM's page tables.
const MEASURED_AT_ONCE: usize = 2;

pub async fn get(app: Shared, Team(team): Team, parts: Parts) -> Result<Json<Overview>> {
    let store = &app.store;
    let filter = Filter { oldest_first: true, ..Filter::default() };
    let records = store.sandboxes(&team, &filter, usize::MAX).await?;
    let durable = Durable::among_sandboxes(&app, &records).await?;
    let measuring = stream::iter(records).map(|record| measure(&app, record, &durable));
    let (mut sandboxes, others): (Vec<_>, _) = tokio::join!(
        measuring.buffered(MEASURED_AT_ONCE).collect(),
        ask_team_nodes::<Overview>(&app, &team, &parts)
    );
    // Only its own node can measure a sandbox.
    let theirs = others?.into_iter().flat_map(|it| it.sandboxes).filter(|it| it.usage.is_some());
    let mut theirs: HashMap<_, _> =
        theirs.map(|it| (it.listed.identity.sandbox_id.clone(), it)).collect();
    for sandbox in &mut sandboxes {
        if let Some(measured) = theirs.remove(&sandbox.listed.identity.sandbox_id) {
            *sandbox = measured;
        }
    }
    let starts = store.latest_starts(&team, MAX_STARTS).await?.into_iter();
    let starts = starts.map(|it| Start { at: it.at, kind: it.kind, millis: it.millis }).collect();
    let hypervisor = app.driver.hypervisor();
    let runtime = Runtime {
        name: hypervisor.name.clone(),
        emulated: hypervisor.is_emulated(),
        isolation: views::isolation(hypervisor.isolation()),
    };
    Ok(Json(Overview { runtime, sandboxes, starts }))
}

async fn measure(app: &Shared, record: SandboxRecord, durable: &Durable) -> MeasuredSandbox {
    let guest = app.sandboxes.find(&record.id).and_then(|sandbox| sandbox.guest());
    // It may end while it is measured.
    let usage = async {
        let guest = guest.as_ref()?;
        let memory = views::memory(guest.memory().await.ok()?);
        Some(Usage { memory, cpu_seconds: guest.cpu_time().ok()?.as_secs_f64() })
    };
    MeasuredSandbox {
        listed: views::listed(&record, durable),
        usage: usage.await,
        uses_browser: guest.is_some_and(|guest| guest.browser.is_open()),
    }
}
