//! `POST /sandboxes` and `POST /v2/sandboxes`.

use std::collections::BTreeMap;

use sandboxd_api::{Connection, NewSandbox, check_metadata, check_variable};
use sandboxd_sandbox::StartSource;
use sandboxd_scheduler::{Create, Idempotency};
use sandboxd_store::{Keep, SandboxSpec};
use sandboxd_templates::Resize;

use super::lifecycle::check_retention;
use super::{images, network, views};
use crate::error::{ApiError, refuse_unknown};
use crate::extract::{Caller, IdempotencyKey, Object, Shared};
use crate::reply::{Created, JsonWith, Result};

const V1_TIMEOUT_SECONDS: u32 = 15;
const V2_TIMEOUT_SECONDS: u32 = 300;
const MAX_GROUP_BYTES: usize = 256;

pub async fn v1(
    app: Shared,
    caller: Caller,
    key: IdempotencyKey,
    Object(body): Object<NewSandbox>,
) -> Result<Created<Connection>> {
    create(&app, caller, key, body, V1_TIMEOUT_SECONDS).await
}

pub async fn v2(
    app: Shared,
    caller: Caller,
    key: IdempotencyKey,
    Object(body): Object<NewSandbox>,
) -> Result<Created<Connection>> {
    if body.secure == Some(false) {
        return Err(ApiError::bad_request(
            "this route always secures a sandbox; secure can't be false",
        ));
    }
    create(&app, caller, key, body, V2_TIMEOUT_SECONDS).await
}

async fn create(
    app: &Shared,
    caller: Caller,
    IdempotencyKey(key): IdempotencyKey,
    body: NewSandbox,
    default_timeout: u32,
) -> Result<Created<Connection>> {
    refuse_unknown(&body.unknown, "")?;
    let idempotency = key.map(|key| {
        let json = serde_json::to_vec(&body).expect("it has only strings as keys");
        Idempotency { key, request_digest: guest_image::digest(&[&json]) }
    });
    body.paused_retention_seconds.map(check_retention).transpose()?;
    body.network.as_ref().map(network::check).transpose()?;
    let image = images::asked_for(app, &caller.team, &body).await?;
    let mounts = body.volume_mounts.clone().unwrap_or_default();
    let (volumes, datasets) = app.volumes.resolve(&caller.team, mounts).await?;
    let defaults = SandboxSpec {
        volumes,
        timeout_seconds: default_timeout,
        retention_seconds: app.default_retention_seconds,
        ..SandboxSpec::default()
    };
    let request = Create {
        team: caller.team,
        template: image.as_ref().map_or(&body.template_id, |it| &it.name).clone(),
        size: Resize {
            cpus: body.cpu_count,
            memory_mib: body.memory_mb,
            disk_mib: body.disk_size_mb,
        },
        boot_in: None,
        datasets,
        secure: body.secure.unwrap_or(true),
        public: body.network.as_ref().and_then(|it| it.allow_public_traffic).unwrap_or(true),
        idempotency,
        parent: None,
        ancestors: Vec::new(),
        spec: SandboxSpec::from_request(body, defaults),
    };
    check(&request.spec)?;
    network::check_stored(app, &request.team, &request.spec.network).await?;
    let sandbox = match image {
        None => app.scheduler.create(&app.templates, request).await?,
        Some(image) => {
            app.scheduler.check(&request.spec)?;
            let template = images::template(app, &image, &request).await?;
            app.scheduler.create_from(StartSource::Template(template), request).await?
        }
    };
    if let Err(error) = app.volumes.check_unchanged(&sandbox.record().spec.volumes).await {
        sandbox.kill().await?;
        return Err(error.into());
    }
    Ok(JsonWith(views::connection(&sandbox.record(), app, &caller.key)))
}

fn check(spec: &SandboxSpec) -> Result<()> {
    if spec.auto_resume && spec.auto_pause == Some(Keep::Disk) {
        return Err(ApiError::bad_request(
            "autoResume needs the memory, so autoPauseMemory can't be false",
        ));
    }
    match &spec.browser_group {
        Some(_) if spec.no_browser => {
            return Err(ApiError::bad_request(
                "a sandbox with no browser can't have a browserGroup",
            ));
        }
        Some(name)
            if !(1..=MAX_GROUP_BYTES).contains(&name.len()) || name.contains(char::is_control) =>
        {
            return Err(ApiError::bad_request(format!(
                "browserGroup has 1 to {MAX_GROUP_BYTES} bytes, and no control characters"
            )));
        }
        _ => {}
    }
    check_metadata(&spec.metadata)?;
    check_variables(&spec.env)
}

pub fn check_variables(env: &BTreeMap<String, String>) -> Result<()> {
    let checked = env.iter().try_for_each(|(name, value)| check_variable(name, value));
    checked.map_err(|why| ApiError::bad_request(format!("in envVars, {why}")))
}
