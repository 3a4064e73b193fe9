//! `POST /sandboxes` and `POST /v2/sandboxes`.

use std::collections::BTreeMap;

use axum::Json;
use axum::http::{HeaderMap, StatusCode};
use sandboxd_engine::{Create, Idempotency, check_variable};
use sandboxd_store::{Keep, Lifecycle, TeamId};
use serde::{Deserialize, Deserializer, Serialize};

use super::extract::{Object, Team};
use super::lifecycle::{check_retention, keep};
use super::network::NetworkRequest;
use super::unbuilt::Others;
use super::views::Connection;
use super::{ApiError, Shared};

const V1_TIMEOUT_SECONDS: u32 = 15;
const V2_TIMEOUT_SECONDS: u32 = 300;
const MAX_METADATA_BYTES: usize = 64 << 10;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NewSandbox {
    #[serde(rename = "templateID")]
    template_id: String,
    timeout: Option<u32>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    secure: Option<bool>,
    #[serde(rename = "allow_internet_access", alias = "allowInternetAccess")]
    allow_internet_access: Option<bool>,
    network: Option<NetworkRequest>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    /// Null is for ever, whereas with no field the operator's setting applies.
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    paused_retention_seconds: Option<Option<u32>>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Debug, Serialize, Deserialize)]
struct AutoResume {
    enabled: bool,
}

fn present<'de, D: Deserializer<'de>>(field: D) -> Result<Option<Option<u32>>, D::Error> {
    Option::deserialize(field).map(Some)
}

type Created = Result<(StatusCode, Json<Connection>), ApiError>;

pub async fn v1(
    app: Shared,
    Team(team): Team,
    headers: HeaderMap,
    Object(body): Object<NewSandbox>,
) -> Created {
    create(&app, body.into_request(&app, team, &headers, V1_TIMEOUT_SECONDS)?).await
}

pub async fn v2(
    app: Shared,
    Team(team): Team,
    headers: HeaderMap,
    Object(body): Object<NewSandbox>,
) -> Created {
    if body.secure == Some(false) {
        return Err(ApiError::bad_request(
            "this route always secures a sandbox; secure can't be false",
        ));
    }
    create(&app, body.into_request(&app, team, &headers, V2_TIMEOUT_SECONDS)?).await
}

async fn create(app: &Shared, request: Create) -> Created {
    let sandbox = app.engine.create(request).await?;
    Ok((StatusCode::CREATED, Json(Connection::of(&sandbox.record(), &app.domain))))
}

impl NewSandbox {
    fn into_request(
        self,
        app: &Shared,
        team: TeamId,
        headers: &HeaderMap,
        default_timeout: u32,
    ) -> Result<Create, ApiError> {
        self.others.refuse_any_in_use("")?;
        let idempotency = self.idempotency(headers)?;
        let lifecycle = Lifecycle {
            auto_pause: (self.auto_pause == Some(true)).then_some(keep(self.auto_pause_memory)),
            auto_resume: self.auto_resume.is_some_and(|resume| resume.enabled),
            timeout_seconds: self.timeout.unwrap_or(default_timeout),
            retention_seconds: self
                .paused_retention_seconds
                .map_or(Ok(app.engine.default_retention()), check_retention)?,
            own_browser: false,
        };
        if lifecycle.auto_resume && lifecycle.auto_pause == Some(Keep::Disk) {
            return Err(ApiError::bad_request(
                "autoResume needs the memory, so autoPauseMemory can't be false",
            ));
        }
        let (metadata, env) =
            (self.metadata.unwrap_or_default(), self.env_vars.unwrap_or_default());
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
        let network = self.network.unwrap_or_default();
        Ok(Create {
            team,
            template: self.template_id,
            lifecycle,
            cpus: self.cpu_count,
            memory_mib: self.memory_mb,
            metadata,
            env,
            secure: self.secure.unwrap_or(true),
            public: network.allow_public_traffic.unwrap_or(true),
            network: network.into_settings(self.allow_internet_access)?,
            idempotency,
            parent: None,
        })
    }

    fn idempotency(&self, headers: &HeaderMap) -> Result<Option<Idempotency>, ApiError> {
        let Some(value) = headers.get("idempotency-key") else {
            return Ok(None);
        };
        let key = value.to_str().ok().filter(|key| (1..=255).contains(&key.len()));
        let key = key.ok_or_else(|| {
            ApiError::bad_request("an Idempotency-Key has 1 to 255 ASCII characters")
        })?;
        let request = serde_json::to_vec(self).map_err(anyhow::Error::from)?;
        Ok(Some(Idempotency {
            key: key.to_owned(),
            request_digest: guest_image::digest(&[&request]),
        }))
    }
}
