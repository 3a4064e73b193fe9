//! The API's calls for events, webhooks and usage.

use reqwest::Method;
use sandboxd_api::{
    Delivery, Event, EventFilter, Paging, SandboxRun, TeamUsage, UsageFilter, Webhook,
    WebhookOptions,
};

use crate::client::Client;
use crate::error::Result;
use crate::http::open;

impl Client {
    /// Returns one page, and makes `paging` ask for the next. After the last, it has no token.
    pub async fn events(&self, filter: &EventFilter, paging: &mut Paging) -> Result<Vec<Event>> {
        self.page(&["sandboxd", "v1", "events"], filter, paging).await
    }

    pub async fn ended_sandboxes(&self) -> Result<Vec<SandboxRun>> {
        self.list(&["sandboxd", "v1", "ended-sandboxes"], &()).await
    }

    pub async fn usage(&self, filter: &UsageFilter) -> Result<Vec<TeamUsage>> {
        self.get(&["sandboxd", "v1", "usage"], filter).await
    }

    pub async fn create_webhook(&self, new: &WebhookOptions) -> Result<Webhook> {
        self.post(&["events", "webhooks"], new).await
    }

    pub async fn webhooks(&self) -> Result<Vec<Webhook>> {
        self.get(&["events", "webhooks"], &()).await
    }

    /// The latest, newest first.
    pub async fn deliveries(&self, webhook_id: &str) -> Result<Vec<Delivery>> {
        self.get(&["events", "webhooks", webhook_id, "deliveries"], &()).await
    }

    pub async fn delete_webhook(&self, id: &str) -> Result<()> {
        open(self.request(Method::DELETE, &["events", "webhooks", id])).await.map(drop)
    }
}
