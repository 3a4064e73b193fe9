//! Teams' webhooks, and the events that are on their way to each.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::sql::{Json, Row, sql};
use crate::{Cursor, Event, Store, TeamId, now};

const WITH_EVENTS: &str = "SELECT events.*, attempts, due_at FROM webhook_deliveries \
    JOIN events ON team_id = $1 AND at = event_at AND id = event_id WHERE webhook_id = $2";

#[derive(Clone, Debug)]
pub struct WebhookRecord {
    pub id: String,
    pub team: TeamId,
    pub name: String,
    /// The types of the events that it takes.
    pub kinds: Vec<String>,
    pub is_enabled: bool,
    pub target: WebhookTarget,
    pub created_at: Timestamp,
}

/// This is stored as encrypted JSON. A URL may itself be a credential.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WebhookTarget {
    pub url: String,
    pub secret: String,
}

#[derive(Clone, Debug)]
pub struct Delivery {
    pub event: Event,
    pub attempts: Vec<Attempt>,
    /// None once it has arrived or has been given up.
    pub due_at: Option<Timestamp>,
}

/// This is stored as JSON.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attempt {
    pub id: String,
    pub at: Timestamp,
    pub millis: u64,
    pub status: Option<u16>,
    /// None if it has succeeded.
    pub error: Option<String>,
}

impl Store {
    /// Adds it, or replaces the one that has its id.
    pub async fn save_webhook(&self, it: &WebhookRecord) -> Result<()> {
        let sql = "INSERT INTO webhooks VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT (id) \
            DO UPDATE SET name = $3, types = $4, is_enabled = $5, target = $6";
        let target = self.always_encrypt(serde_json::to_string(&it.target)?)?;
        let kinds = Json(&it.kinds);
        let sql = sql!(sql, it.id, it.team, it.name, kinds, it.is_enabled, target, it.created_at);
        self.durable.run(sql).await.map(drop)
    }

    pub async fn remove_webhook(&self, id: &str) -> Result<()> {
        self.durable.run(sql!("DELETE FROM webhooks WHERE id = $1", id)).await.map(drop)
    }

    pub async fn webhooks(&self, team: &TeamId) -> Result<Vec<WebhookRecord>> {
        let sql = sql!("SELECT * FROM webhooks WHERE team_id = $1 ORDER BY created_at", team);
        self.readers.all(sql, |row| self.decode_webhook(row)).await
    }

    /// The enabled ones that have something to be sent now.
    pub async fn due_webhooks(&self) -> Result<Vec<WebhookRecord>> {
        let sql = "SELECT * FROM webhooks WHERE is_enabled AND EXISTS \
            (SELECT 1 FROM webhook_deliveries WHERE webhook_id = webhooks.id AND due_at <= $1)";
        self.readers.all(sql!(sql, now()), |row| self.decode_webhook(row)).await
    }

    /// Takes some deliveries that are due, oldest first. No other node gets them before `until`.
    pub async fn claim_deliveries(
        &self,
        webhook: &WebhookRecord,
        limit: u32,
        until: Timestamp,
    ) -> Result<Vec<Delivery>> {
        let claim = "UPDATE webhook_deliveries SET due_at = $3 WHERE webhook_id = $1 \
            AND due_at <= $2 AND (event_at, event_id) IN (SELECT event_at, event_id \
            FROM webhook_deliveries WHERE webhook_id = $1 AND due_at <= $2 \
            ORDER BY due_at LIMIT $4) RETURNING event_id AS id";
        let ids: Vec<String> = self.quick.ids(sql!(claim, webhook.id, now(), until, limit)).await?;
        let read = format!("{WITH_EVENTS} AND due_at = $3 ORDER BY at");
        let read = sql!(read, webhook.team, webhook.id, until);
        let mut found = self.quick.all(read, |row| self.decode_delivery(row)).await?;
        found.retain(|it| ids.contains(&it.event.id));
        // The events of the others have been deleted.
        for id in ids.iter().filter(|id| found.iter().all(|it| it.event.id != **id)) {
            let sql = "DELETE FROM webhook_deliveries WHERE webhook_id = $1 AND due_at = $2 \
                AND event_id = $3";
            self.quick.run(sql!(sql, webhook.id, until, id)).await?;
        }
        Ok(found)
    }

    pub async fn save_delivery(&self, webhook_id: &str, it: &Delivery) -> Result<()> {
        let sql = "UPDATE webhook_deliveries SET due_at = $4, attempts = $5 \
            WHERE webhook_id = $1 AND event_at = $2 AND event_id = $3";
        let sql = sql!(sql, webhook_id, it.event.at, it.event.id, it.due_at, Json(&it.attempts));
        self.quick.run(sql).await.map(drop)
    }

    /// Newest first.
    pub async fn deliveries(
        &self,
        webhook: &WebhookRecord,
        after: Option<&Cursor>,
        limit: u32,
    ) -> Result<Vec<Delivery>> {
        let mut sql = sql!(WITH_EVENTS, webhook.team, webhook.id);
        if let Some(last) = after {
            sql.push(" AND (event_at, event_id) < (", last.started_at);
            sql.push(", ", &last.id).text += ")";
        }
        sql.push(" ORDER BY event_at DESC, event_id DESC LIMIT ", limit);
        self.readers.all(sql, |row| self.decode_delivery(row)).await
    }

    /// Deletes the team's deliveries whose events are gone.
    pub async fn forget_deliveries(&self, team: &TeamId) -> Result<()> {
        let sql = "DELETE FROM webhook_deliveries \
            WHERE webhook_id IN (SELECT id FROM webhooks WHERE team_id = $1) AND NOT EXISTS \
            (SELECT 1 FROM events WHERE team_id = $1 AND at = event_at AND id = event_id)";
        self.quick.run(sql!(sql, team)).await.map(drop)
    }

    fn decode_webhook(&self, row: &Row) -> Result<WebhookRecord> {
        Ok(WebhookRecord {
            id: row.get("id")?,
            team: row.get("team_id")?,
            name: row.get("name")?,
            kinds: row.json("types")?,
            is_enabled: row.get("is_enabled")?,
            target: self.decrypt_json(row, "target")?,
            created_at: row.get("created_at")?,
        })
    }

    fn decode_delivery(&self, row: &Row) -> Result<Delivery> {
        let (attempts, due_at) = (row.json("attempts")?, row.optional("due_at")?);
        Ok(Delivery { event: self.decode_event(row)?, attempts, due_at })
    }
}
