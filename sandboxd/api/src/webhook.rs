//! Webhooks, which are sent a team's events.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A new one needs `name`, `url`, `events` and `signatureSecret`. An update changes what it has.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct WebhookOptions {
    pub name: Option<String>,
    pub url: Option<String>,
    /// The types of the events that it takes.
    pub events: Option<Vec<String>>,
    /// The default is true.
    pub enabled: Option<bool>,
    pub signature_secret: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Webhook {
    pub id: String,
    pub team_id: String,
    pub name: String,
    /// A read-only key gets only its scheme and its host.
    pub url: String,
    pub events: Vec<String>,
    pub enabled: bool,
    pub created_at: Timestamp,
}

/// One event's way to a webhook.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Delivery {
    pub event_id: String,
    pub event_type: String,
    pub sandbox_id: String,
    pub attempts: Vec<DeliveryAttempt>,
    /// Null once it has arrived or has been given up.
    #[schema(required)]
    pub next_attempt_at: Option<Timestamp>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct DeliveryAttempt {
    /// What its header `e2b-delivery-id` had.
    pub id: String,
    pub timestamp: Timestamp,
    pub duration_ms: u64,
    #[schema(required)]
    pub response_http_status_code: Option<u16>,
    /// Null if it has succeeded.
    #[schema(required)]
    pub error_message: Option<String>,
}
