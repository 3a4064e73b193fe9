//! All that the dashboard and `sandboxd top` show, in one answer.

use std::collections::HashMap;

use axum::Json;
use axum::http::request::Parts;
use futures_util::{StreamExt, stream};
use sandboxd_api::{Activity, MeasuredSandbox, MemoryPressure, Overview, Runtime, Start, Usage};
use sandboxd_driver::{Pressure, RunState};
use sandboxd_store::{Filter, SandboxRecord, TeamId};

use super::durable::Durable;
use super::views;
use crate::cluster::relay::ask_team_nodes;
use crate::extract::{Shared, Team};
use crate::reply::Result;

const MAX_STARTS: u32 = 500;
const MAX_PAUSED: usize = 500;
/// Each sandbox's metadata is left out if it would bring the whole past this.
const MAX_METADATA_BYTES: usize = 2 << 20;
/// Each walks a VMM's page tables.
const MEASURED_AT_ONCE: usize = 2;

pub async fn get(app: Shared, Team(team): Team, parts: Parts) -> Result<Json<Overview>> {
    let store = &app.store;
    let (records, older_paused) = shown(&app, &team).await?;
    let durable = Durable::among_sandboxes(&app, &records).await?;
    let measuring = stream::iter(records).map(|record| measure(&app, record, &durable));
    let (mut sandboxes, others): (Vec<_>, _) = tokio::join!(
        measuring.buffered(MEASURED_AT_ONCE).collect(),
        ask_team_nodes::<Overview>(&app, &team, &parts)
    );
    let others = others?;
    let own = match app.driver.pressure() {
        Pressure::None => MemoryPressure::None,
        Pressure::Low => MemoryPressure::Low,
        Pressure::High => MemoryPressure::High,
        Pressure::Critical => MemoryPressure::Critical,
    };
    let memory_pressure = others.iter().map(|it| it.memory_pressure).fold(own, Ord::max);
    // Only its own node can measure a sandbox.
    let theirs = others.into_iter().flat_map(|it| it.sandboxes).filter(|it| it.usage.is_some());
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
    Ok(Json(Overview { runtime, sandboxes, older_paused, starts, memory_pressure }))
}

/// The running sandboxes and the newest paused ones, oldest first, and how many are left out.
async fn shown(app: &Shared, team: &TeamId) -> Result<(Vec<SandboxRecord>, u32)> {
    let (mut by_id, mut room, mut older_paused) = (HashMap::new(), MAX_METADATA_BYTES, 0);
    // The second list has both states, so that a resume between the two hides no sandbox.
    for (is_paused, most) in [(Some(false), usize::MAX), (None, MAX_PAUSED)] {
        let (mut filter, mut paused) = (Filter { is_paused, ..Filter::default() }, 0);
        loop {
            let page = app.store.sandboxes(team, &filter, most).await?;
            for mut record in page.records {
                paused += usize::from(record.seems_paused());
                if paused > most {
                    break;
                }
                by_id.entry(record.id.clone()).or_insert_with(|| {
                    match room.checked_sub(record.spec.metadata_bytes()) {
                        Some(left) => room = left,
                        None => record.spec.metadata.clear(),
                    }
                    record.spec.network = Default::default();
                    record
                });
            }
            if paused > most {
                let all = app.store.count_seeming_paused(team).await?;
                older_paused = all.saturating_sub(most.try_into().unwrap_or(u32::MAX));
                break;
            }
            let Some(next) = page.next else { break };
            filter.after = Some(next);
        }
    }
    let mut records: Vec<_> = by_id.into_values().collect();
    records.sort_by(|a, b| (a.started_at, &a.id).cmp(&(b.started_at, &b.id)));
    Ok((records, older_paused))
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
        activity: guest.as_ref().map(|guest| match guest.run_state() {
            RunState::Awake => Activity::Awake,
            RunState::Asleep => Activity::Asleep,
            RunState::WaitingForMemory => Activity::WaitingForMemory,
            RunState::WaitingForDisk => Activity::WaitingForDisk,
        }),
        wake_millis: guest
            .as_ref()
            .and_then(|it| it.last_wake())
            .map(|it| it.as_secs_f64() * 1000.0),
        uses_browser: guest.is_some_and(|guest| guest.browser.is_open()),
    }
}
