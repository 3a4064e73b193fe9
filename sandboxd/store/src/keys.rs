//! Teams' API keys, and a cluster's own secrets.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::error::{Error, Result};
use crate::sql::{Bind, Column, Row, Sql, Value, sql};
use crate::{Store, now, random_hex};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TeamId(String);

#[derive(Clone, Debug)]
pub struct KeyRecord {
    pub id: String,
    pub team: String,
    pub team_id: TeamId,
    pub hash: String,
    pub suffix: String,
    pub created_at: Timestamp,
}

impl From<String> for TeamId {
    fn from(id: String) -> Self {
        Self(id)
    }
}

impl TeamId {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Bind for TeamId {
    fn value(&self) -> Value {
        self.0.value()
    }
}

impl Column for TeamId {
    fn read(row: &Row, name: &str) -> Result<Option<Self>> {
        Ok(row.optional(name)?.map(Self))
    }
}

impl Store {
    /// A new key, in the form that E2B's older clients insist on. It is valid once it is added.
    pub fn generate_key() -> String {
        format!("e2b_{}", random_hex::<20>())
    }

    /// Gives `key` to the team of that name, which is created if it is new.
    pub async fn add_key(&self, team: &str, key: &str) -> Result<()> {
        let add = "INSERT INTO api_keys (id, team_id, hash, suffix, created_at) \
            SELECT $1, id, $2, $3, $4 FROM teams WHERE name = $5 AND state <> 'removed'";
        let (id, suffix) = (random_hex::<6>(), &key[key.len() - 4..]);
        let add = sql!(add, id, hash(key.as_bytes()), suffix, now(), team);
        match self.durable.transact(vec![add_team(team), add]).await?[1] {
            0 => Err(Error::Conflict(format!("the team '{team}' is still being removed"))),
            _ => Ok(()),
        }
    }

    pub async fn has_teams(&self) -> Result<bool> {
        Ok(self.readers.id::<String>(sql!("SELECT id FROM teams LIMIT 1")).await?.is_some())
    }

    pub async fn team_of_key(&self, key: &[u8]) -> Result<Option<TeamId>> {
        self.readers.id(sql!("SELECT team_id AS id FROM api_keys WHERE hash = $1", hash(key))).await
    }

    /// The form in which a key is stored.
    pub fn hash_of_key(key: &[u8]) -> String {
        hash(key)
    }

    /// A text that changes whenever a key comes or goes, or a team changes its state.
    pub async fn keys_version(&self) -> Result<String> {
        let sql = "SELECT (SELECT COUNT(*) || ' ' || COALESCE(MAX(created_at), 0) FROM api_keys) \
            || ' ' || COUNT(*) || ' ' || COALESCE(SUM(changes), 0) AS id FROM teams";
        Ok(self.readers.id(sql!(sql)).await?.unwrap_or_default())
    }

    pub async fn keys(&self) -> Result<Vec<KeyRecord>> {
        let sql = "SELECT k.id, t.name, k.team_id, k.hash, k.suffix, k.created_at FROM api_keys k \
            JOIN teams t ON t.id = k.team_id ORDER BY k.created_at";
        let decode = |row: &Row| {
            Ok(KeyRecord {
                id: row.get("id")?,
                team: row.get("name")?,
                team_id: row.get("team_id")?,
                hash: row.get("hash")?,
                suffix: row.get("suffix")?,
                created_at: row.get("created_at")?,
            })
        };
        self.readers.all(sql!(sql), decode).await
    }

    /// False if there was no such key.
    pub async fn remove_key(&self, id: &str) -> Result<bool> {
        let note = "UPDATE teams SET has_removed_key = TRUE, changes = changes + 1 \
            WHERE id IN (SELECT team_id FROM api_keys WHERE id = $1)";
        let remove = sql!("DELETE FROM api_keys WHERE id = $1", id);
        Ok(self.durable.transact(vec![sql!(note, id), remove]).await?[1] > 0)
    }

    /// Returns the secret of that name that all nodes share. The first node's `proposal` becomes
    /// it.
    pub async fn secret(&self, name: &str, proposal: &str) -> Result<String> {
        let sql = "INSERT INTO secrets VALUES ($1, $2) ON CONFLICT (name) \
            DO UPDATE SET value = secrets.value RETURNING value AS id";
        Ok(self.durable.id(sql!(sql, name, proposal)).await?.expect("it inserts or updates"))
    }
}

fn add_team(name: &str) -> Sql {
    let sql = "INSERT INTO teams (id, name, created_at) VALUES ($1, $2, $3) \
        ON CONFLICT (name) DO NOTHING";
    sql!(sql, uuid::Uuid::new_v4().to_string(), name, now())
}

fn hash(key: &[u8]) -> String {
    data_encoding::HEXLOWER.encode(&Sha256::digest(key))
}
