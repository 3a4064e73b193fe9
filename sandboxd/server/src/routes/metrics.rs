//! What sandboxes use: as the guest sees it, as the host sees it, and for Prometheus.

use std::collections::{BTreeMap, BTreeSet};

use axum::Json;
use axum::http::header;
use axum::http::request::Parts;
use axum::response::IntoResponse;
use futures_util::future::OptionFuture;
use futures_util::future::join_all;
use jiff::Timestamp;
use sandboxd_api::{LatestSamples, Memory, Sample, SampleFilter, SandboxIds};
use sandboxd_common::set_gauge;

use sandboxd_events::kind;
use sandboxd_store::{EventFilter, TeamId};

use super::{events, views};
use crate::cluster::relay::ask_team_nodes;
use crate::error::ApiError;
use crate::extract::{Id, Monitor, Owned, Params, Shared, Team};
use crate::reply::Result;

const MAX_IDS: usize = 100;
const MAX_RECORDED_VMS: u32 = 20;

pub async fn prometheus(app: Shared, _: Monitor) -> impl IntoResponse {
    let (running, paused) = app.sandboxes.recount().await;
    set_gauge(&app.metrics.sandboxes, running);
    set_gauge(&app.metrics.paused, paused);
    app.driver.update_gauges();
    app.admission.update_gauges().await;
    let traffic = OptionFuture::from(app.node.as_ref().map(|node| node.metrics())).await;
    (
        [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
        traffic.unwrap_or_default() + &app.metrics.encode(),
    )
}

pub async fn memory(Owned(sandbox): Owned) -> Result<Json<Memory>> {
    Ok(Json(match sandbox.guest() {
        Some(guest) => views::memory(guest.memory().await?),
        None => Memory::default(),
    }))
}

pub async fn history(
    app: Shared,
    Team(team): Team,
    Id(id): Id,
    Params(window): Params<SampleFilter>,
) -> Result<Json<Vec<Sample>>> {
    let window = window.start.unwrap_or(i64::MIN)..=window.end.unwrap_or(i64::MAX);
    if window.is_empty() {
        return Err(ApiError::bad_request("start is after end"));
    }
    let sandbox = app.scheduler.of_team(&team, &id).await;
    let samples = match sandbox.as_ref().ok().and_then(|it| it.guest()) {
        Some(guest) => guest.samples(&app.limiter.room_for_reports(&team)).await?,
        None => match recorded(&app, &team, &id).await? {
            Some(samples) => samples,
            None => sandbox.map(|_| Vec::new())?,
        },
    };
    Ok(Json(
        samples.iter().filter(|sample| window.contains(&sample.unix_seconds)).map(view).collect(),
    ))
}

/// What the host has measured of the VMs that a sandbox has had. None if there is no record of it.
async fn recorded(
    app: &Shared,
    team: &TeamId,
    id: &str,
) -> Result<Option<Vec<guest_protocol::Sample>>> {
    let kinds = [kind::SAMPLES, kind::KILLED].map(Into::into).into();
    let filter = EventFilter { sandbox_id: Some(id.into()), kinds, ..EventFilter::default() };
    let found = events::find(app, team, &filter, MAX_RECORDED_VMS).await?.0;
    let samples = found.iter().rev().flat_map(|it| events::field::<Vec<_>>(it, "samples"));
    Ok((!found.is_empty()).then(|| samples.collect()))
}

pub async fn latest(
    app: Shared,
    Team(team): Team,
    Params(ids): Params<SandboxIds>,
    parts: Parts,
) -> Result<Json<LatestSamples>> {
    let ids: Vec<_> = ids.sandbox_ids.split(',').collect();
    if ids.len() > MAX_IDS {
        return Err(ApiError::bad_request(format!(
            "sandbox_ids may name at most {MAX_IDS} sandboxes"
        )));
    }
    let room = app.limiter.room_for_reports(&team);
    let last = async |id: &str| {
        let sandbox = app.sandboxes.find(id).filter(|sandbox| sandbox.record().team == team)?;
        Some((id.to_owned(), view(sandbox.guest()?.samples(&room).await.ok()?.last()?)))
    };
    let (here, others) = tokio::join!(
        join_all(BTreeSet::from_iter(ids).into_iter().map(last)),
        ask_team_nodes::<LatestSamples>(&app, &team, &parts)
    );
    let mut found: BTreeMap<_, _> = here.into_iter().flatten().collect();
    found.extend(others?.into_iter().flat_map(|it| it.sandboxes));
    Ok(Json(LatestSamples { sandboxes: found }))
}

fn view(sample: &guest_protocol::Sample) -> Sample {
    // The guest may send any number, and JSON has none for infinity.
    let percent = Some(f64::from(sample.cpu_used_pct)).filter(|it| it.is_finite()).unwrap_or(0.0);
    Sample {
        timestamp: Timestamp::from_second(sample.unix_seconds.max(0)).unwrap_or_default(),
        timestamp_unix: sample.unix_seconds,
        cpu_count: sample.cpu_count,
        cpu_used_pct: (percent * 100.0).round() / 100.0,
        mem_used: sample.mem_used,
        mem_total: sample.mem_total,
        mem_cache: sample.mem_cache,
        disk_used: sample.disk_used,
        disk_total: sample.disk_total,
    }
}
