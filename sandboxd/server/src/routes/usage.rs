//! What a team has used over time: E2B's metrics by the minute, and our sums for longer periods.

use std::collections::BTreeMap;

use axum::Json;
use axum::http::StatusCode;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use sandboxd_api::{
    self as api, MaxMetricFilter, MaxTeamMetric, MetricName, SampleFilter, TeamMetric, UsageFilter,
    UsagePeriod,
};
use sandboxd_store::{Period, TeamId, Usage, now};

use crate::app::App;
use crate::error::ApiError;
use crate::extract::{Id, Params, Shared, Team};
use crate::reply::{Csv, Result};

const USUAL_METRICS: SignedDuration = SignedDuration::from_hours(7 * 24);
const USUAL_USAGE: SignedDuration = SignedDuration::from_hours(30 * 24);

pub async fn metrics(
    app: Shared,
    Team(team): Team,
    Id(id): Id,
    Params(window): Params<SampleFilter>,
) -> Result<Json<Vec<TeamMetric>>> {
    if id != team.as_str() {
        let message = "the API key is another team's; GET /teams has its team's id";
        return Err(ApiError::new(StatusCode::FORBIDDEN, message));
    }
    let time = |seconds: Option<i64>| seconds.map(Timestamp::from_second).transpose();
    let (Ok(start), Ok(end)) = (time(window.start), time(window.end)) else {
        return Err(ApiError::bad_request("start and end are Unix times in seconds"));
    };
    let minutes =
        read(&app, &team, Period::Minute, start.unwrap_or(now() - USUAL_METRICS), end).await?;
    let view = |(timestamp, usage): (Timestamp, Usage)| TeamMetric {
        timestamp,
        timestamp_unix: timestamp.as_second(),
        concurrent_sandboxes: usage.most_running,
        sandbox_start_rate: usage.started as f64 / 60.0,
    };
    Ok(Json(minutes.into_iter().map(view).collect()))
}

pub async fn max(
    app: Shared,
    team: Team,
    id: Id,
    window: Params<SampleFilter>,
    Params(MaxMetricFilter { metric }): Params<MaxMetricFilter>,
) -> Result<Json<MaxTeamMetric>> {
    let value = |it: TeamMetric| match metric {
        MetricName::ConcurrentSandboxes => (it.timestamp, it.concurrent_sandboxes as f64),
        MetricName::SandboxStartRate => (it.timestamp, it.sandbox_start_rate),
    };
    let all = metrics(app, team, id, window).await?.0.into_iter().map(value);
    let (timestamp, value) =
        all.max_by(|one, other| one.1.total_cmp(&other.1)).unwrap_or((now(), 0.0));
    Ok(Json(MaxTeamMetric { timestamp, timestamp_unix: timestamp.as_second(), value }))
}

pub async fn json(
    app: Shared,
    Team(team): Team,
    Params(filter): Params<UsageFilter>,
) -> Result<Json<Vec<api::TeamUsage>>> {
    let (since, period) =
        (filter.since.unwrap_or(now() - USUAL_USAGE), filter.period.unwrap_or_default());
    let mut sums: BTreeMap<Timestamp, Usage> = BTreeMap::new();
    for (hour, usage) in read(&app, &team, Period::Hour, since, filter.until).await? {
        sums.entry(start_of(period, hour).map_err(anyhow::Error::new)?).or_default().add(&usage);
    }
    let view = |(start, usage): (Timestamp, Usage)| api::TeamUsage {
        team: app.events.team_name(&team).to_string(),
        start,
        sandboxes_started: usage.started,
        most_running: usage.most_running,
        sandbox_seconds: usage.sandbox_millis as f64 / 1000.0,
        vcpu_seconds: usage.vcpu_millis as f64 / 1000.0,
        memory_gib_seconds: (usage.memory_mib_millis / 1024) as f64 / 1000.0,
        sent_bytes: usage.sent_bytes,
        received_bytes: usage.received_bytes,
    };
    Ok(Json(sums.into_iter().map(view).collect()))
}

pub async fn csv(app: Shared, team: Team, filter: Params<UsageFilter>) -> Result<Csv> {
    Ok(Csv(api::usage_as_csv(&json(app, team, filter).await?).map_err(anyhow::Error::new)?))
}

async fn read(
    app: &App,
    team: &TeamId,
    period: Period,
    from: Timestamp,
    until: Option<Timestamp>,
) -> Result<Vec<(Timestamp, Usage)>> {
    if until.is_some_and(|until| until < from) {
        return Err(ApiError::bad_request("the start is after the end"));
    }
    // On a full disk, what has been written can still be read.
    let _ = app.events.flush_usage().await;
    Ok(app.store.usage(team, period, from, until.unwrap_or(Timestamp::MAX)).await?)
}

fn start_of(period: UsagePeriod, hour: Timestamp) -> std::result::Result<Timestamp, jiff::Error> {
    let day = TimeZone::UTC.to_datetime(hour).date();
    match period {
        UsagePeriod::Hour => Ok(hour),
        UsagePeriod::Day => TimeZone::UTC.to_timestamp(day.into()),
        UsagePeriod::Month => TimeZone::UTC.to_timestamp(day.first_of_month().into()),
    }
}
