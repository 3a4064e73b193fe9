//! `POST /sandboxes` and `POST /v2/sandboxes`.

use sandboxd_api::{Connection, NewSandbox, check_variable};
use sandboxd_engine::{Create, Idempotency};
use sandboxd_store::{Keep, Lifecycle, TeamId};

use super::lifecycle::{check_retention, keep};
use super::{network, views};
use crate::error::{ApiError, refuse_unknown};
use crate::extract::{IdempotencyKey, Object, Shared, Team};
use crate::reply::{Created, JsonWith, Result};

const V1_TIMEOUT_SECONDS: u32 = 15;
const V2_TIMEOUT_SECONDS: u32 = 300;
const MAX_METADATA_BYTES: usize = 64 << 10;

pub async fn v1(
    app: Shared,
    Team(team): Team,
    key: IdempotencyKey,
    Object(body): Object<NewSandbox>,
) -> Result<Created<Connection>> {
    create(&app, team, key, body, V1_TIMEOUT_SECONDS).await
}

pub async fn v2(
    app: Shared,
    Team(team): Team,
    key: IdempotencyKey,
    Object(body): Object<NewSandbox>,
) -> Result<Created<Connection>> {
    if body.secure == Some(false) {
        return Err(ApiError::bad_request(
            "this route always secures a sandbox; secure can't be false",
        ));
    }
    create(&app, team, key, body, V2_TIMEOUT_SECONDS).await
}

async fn create(
    app: &Shared,
    team: TeamId,
    IdempotencyKey(key): IdempotencyKey,
    body: NewSandbox,
    default_timeout: u32,
) -> Result<Created<Connection>> {
    refuse_unknown(&body.unknown, "")?;
    let idempotency = key.map(|key| {
        let json = serde_json::to_vec(&body).expect("it has only strings as keys");
        Idempotency { key, request_digest: guest_image::digest(&[&json]) }
    });
    let lifecycle = Lifecycle {
        auto_pause: (body.auto_pause == Some(true)).then_some(keep(body.auto_pause_memory)),
        auto_resume: body.auto_resume.is_some_and(|resume| resume.enabled),
        timeout_seconds: body.timeout.unwrap_or(default_timeout),
        retention_seconds: body
            .paused_retention_seconds
            .map_or(Ok(app.engine.default_retention()), check_retention)?,
        own_browser: false,
    };
    if lifecycle.auto_resume && lifecycle.auto_pause == Some(Keep::Disk) {
        return Err(ApiError::bad_request(
            "autoResume needs the memory, so autoPauseMemory can't be false",
        ));
    }
    let (metadata, env) = (body.metadata.unwrap_or_default(), body.env_vars.unwrap_or_default());
    if metadata.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>()
        > MAX_METADATA_BYTES
    {
        return Err(ApiError::bad_request(format!(
            "metadata may have at most {} KiB",
            MAX_METADATA_BYTES >> 10
        )));
    }
    let checked = env.iter().try_for_each(|(name, value)| check_variable(name, value));
    checked.map_err(|why| ApiError::bad_request(format!("in envVars, {why}")))?;
    let network = body.network.unwrap_or_default();
    let request = Create {
        team,
        template: body.template_id,
        lifecycle,
        cpus: body.cpu_count,
        memory_mib: body.memory_mb,
        metadata,
        env,
        secure: body.secure.unwrap_or(true),
        public: network.allow_public_traffic.unwrap_or(true),
        network: network::settings(network, body.allow_internet_access)?,
        idempotency,
        parent: None,
    };
    let sandbox = app.engine.create(request).await?;
    Ok(JsonWith(views::connection(&sandbox.record(), &app.domain)))
}
