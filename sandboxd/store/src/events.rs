//! The record of what has happened to each team's sandboxes, keys and secrets.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::Result;
use crate::sql::{Row, Sql, sql};
use crate::{Cursor, Store, TeamId, now};

const ROWS_PER_STATEMENT: usize = 50;
const ROWS_PER_DELETE: u32 = 2000;
/// What a row and its indexes take, beside its details.
const ROW_BYTES: usize = 400;
/// A page of events ends early once it has this much.
const PAGE_BYTES: u64 = 2 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub id: String,
    pub team: TeamId,
    pub at: Timestamp,
    /// Such as `sandbox.lifecycle.created`. Its second word is its category.
    pub kind: String,
    /// Empty if it is about no sandbox.
    pub sandbox_id: String,
    pub details: EventDetails,
}

/// This is stored as encrypted JSON, since commands may have passwords in them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct EventDetails {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<Actor>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub template_id: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub build_id: String,
    pub data: Value,
}

/// The API key that has asked for something.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Actor {
    pub id: String,
    pub name: String,
}

#[derive(Clone, Debug, Default)]
pub struct EventFilter {
    pub sandbox_id: Option<String>,
    /// An event must have one of these categories or one of these types.
    pub categories: Vec<String>,
    pub kinds: Vec<String>,
    pub since: Option<Timestamp>,
    pub is_ascending: bool,
    /// The last event of the page before.
    pub after: Option<Cursor>,
    pub offset: u32,
}

impl Event {
    pub fn new(team: &TeamId, sandbox_id: &str, kind: &str, data: Value) -> Self {
        Self {
            id: uuid::Uuid::new_v4().to_string(),
            team: team.clone(),
            at: now(),
            kind: kind.into(),
            sandbox_id: sandbox_id.into(),
            details: EventDetails { data, ..EventDetails::default() },
        }
    }

    pub fn by(mut self, key: Option<Actor>) -> Self {
        self.details.key = key;
        self
    }

    pub fn category(&self) -> &str {
        Self::category_of(&self.kind)
    }

    pub fn category_of(kind: &str) -> &str {
        kind.split('.').nth(1).unwrap_or_default()
    }

    /// About what it takes in the database.
    pub fn bytes(&self) -> usize {
        ROW_BYTES + self.details.data.to_string().len() * 4 / 3
    }
}

impl Store {
    /// Also queues each for the webhooks that take it. A call that is repeated adds nothing.
    pub async fn add_events(&self, events: &[Event]) -> Result<()> {
        self.quick.transact(self.inserts_of(events)).await.map(drop)
    }

    pub(crate) fn inserts_of(&self, events: &[Event]) -> Vec<Sql> {
        let insert = |events: &[Event]| {
            let mut sql = sql!("INSERT INTO events VALUES ");
            for (index, event) in events.iter().enumerate() {
                sql.push(if index == 0 { "(" } else { "), (" }, &event.team)
                    .push(", ", event.at)
                    .push(", ", &event.id)
                    .push(", ", &event.sandbox_id)
                    .push(", ", event.category())
                    .push(", ", &event.kind)
                    .push(", ", event.bytes() as u64)
                    .push(", ", self.encrypt_json(&event.details));
            }
            sql.text += ") ON CONFLICT DO NOTHING";
            sql
        };
        let mut statements: Vec<_> = events.chunks(ROWS_PER_STATEMENT).map(insert).collect();
        statements.extend(events.chunks(ROWS_PER_STATEMENT).map(queue_deliveries));
        statements
    }

    /// Returns at most `limit` events, and whether more follow.
    pub async fn events(
        &self,
        team: &TeamId,
        filter: &EventFilter,
        limit: u32,
    ) -> Result<(Vec<Event>, bool)> {
        let select = |columns: &str, limit: u32| {
            let mut sql = sql!(format!("SELECT {columns} FROM events WHERE team_id = $1"), team);
            if let Some(id) = &filter.sandbox_id {
                sql.push(" AND sandbox_id = ", id);
            }
            // With one category, this lets its index be used.
            sql.text += " AND category IN (NULL";
            let of_kinds = filter.kinds.iter().map(|kind| Event::category_of(kind));
            let categories = filter.categories.iter().map(String::as_str).chain(of_kinds);
            categories.fold(&mut sql, |sql, it| sql.push(", ", it)).text +=
                ") AND (category IN (NULL";
            filter.categories.iter().fold(&mut sql, |sql, it| sql.push(", ", it)).text +=
                ") OR type IN (NULL";
            filter.kinds.iter().fold(&mut sql, |sql, it| sql.push(", ", it)).text += "))";
            if let Some(time) = filter.since {
                sql.push(" AND at >= ", time);
            }
            let (beyond, order) = if filter.is_ascending { (">", "ASC") } else { ("<", "DESC") };
            if let Some(last) = &filter.after {
                sql.push(&format!(" AND (at, id) {beyond} ("), last.started_at);
                sql.push(", ", &last.id).text += ")";
            }
            sql.push(&format!(" ORDER BY at {order}, id {order} LIMIT "), limit);
            sql.push(" OFFSET ", filter.offset);
            sql
        };
        let sizes: Vec<u64> = self.readers.ids(select("bytes AS id", limit + 1)).await?;
        let mut before = 0;
        let fits = |bytes: &&u64| {
            before += **bytes;
            before - **bytes < PAGE_BYTES
        };
        let count = sizes.iter().take(limit as usize).take_while(fits).count();
        let page = select("*", u32::try_from(count).unwrap_or(limit));
        Ok((self.readers.all(page, |row| self.decode_event(row)).await?, sizes.len() > count))
    }

    /// Deletes a team's events from before `time`.
    pub async fn forget_events(&self, team: &TeamId, time: Timestamp) -> Result<()> {
        self.delete_events(team, None, time).await
    }

    /// Deletes the oldest of a team's events of one category, until the rest take `max_bytes`.
    /// Returns whether there were any to delete.
    pub async fn trim_events(&self, team: &TeamId, category: &str, max_bytes: u64) -> Result<bool> {
        let sql = "SELECT at AS id FROM (SELECT at, SUM(bytes) OVER (ORDER BY at DESC) AS total \
            FROM events WHERE team_id = $1 AND category = $2) AS sums WHERE total > $3 LIMIT 1";
        let Some(time) = self.readers.id(sql!(sql, team, category, max_bytes)).await? else {
            return Ok(false);
        };
        self.delete_events(team, Some(category), time).await.map(|()| true)
    }

    /// It deletes a few at a time, so that no other write waits long.
    async fn delete_events(
        &self,
        team: &TeamId,
        category: Option<&str>,
        until: Timestamp,
    ) -> Result<()> {
        let sql = "DELETE FROM events WHERE (team_id, at, id) IN (SELECT team_id, at, id \
            FROM events WHERE team_id = $1 AND at <= $2 AND category = COALESCE($3, category) \
            LIMIT $4)";
        while self.quick.run(sql!(sql, team, until, category, ROWS_PER_DELETE)).await? > 0 {
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
        Ok(())
    }

    pub(crate) fn decode_event(&self, row: &Row) -> Result<Event> {
        Ok(Event {
            id: row.get("id")?,
            team: row.get("team_id")?,
            at: row.get("at")?,
            kind: row.get("type")?,
            sandbox_id: row.get("sandbox_id")?,
            details: self.decrypt_json(row, "details")?,
        })
    }
}

/// The statement that queues these events for the webhooks that take them.
fn queue_deliveries(events: &[Event]) -> Sql {
    let mut sql = sql!("WITH new (team, at, event, type) AS (VALUES ");
    for (index, event) in events.iter().enumerate() {
        sql.push(if index == 0 { "(" } else { "), (" }, &event.team)
            .push(", ", event.at)
            .push(", ", &event.id)
            .push(", ", format!("%\"{}\"%", event.kind));
    }
    sql.text += ")) INSERT INTO webhook_deliveries SELECT id, at, event, at, '[]' FROM new, webhooks \
        WHERE team_id = team AND is_enabled AND types LIKE type ON CONFLICT DO NOTHING";
    sql
}
