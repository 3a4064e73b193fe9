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
    pub last_used_at: Option<Timestamp>,
    pub options: KeyOptions,
}

#[derive(Clone, Debug, Default)]
pub struct KeyOptions {
    /// For people. It may be empty, and need not be unique.
    pub name: String,
    pub is_read_only: bool,
    pub expires_at: Option<Timestamp>,
}

const SELECT_KEYS: &str = "SELECT k.id, k.team_id, k.hash, k.suffix, k.created_at, k.last_used_at, \
    k.name, k.is_read_only, k.expires_at, t.name AS team FROM api_keys k JOIN teams t ON t.id = k.team_id";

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
        self.add_key_with(team, key, KeyOptions::default()).await
    }

    pub async fn add_key_with(&self, team: &str, key: &str, options: KeyOptions) -> Result<()> {
        let KeyOptions { name, is_read_only, expires_at } = options;
        let add = "INSERT INTO api_keys \
            (id, team_id, hash, suffix, created_at, name, is_read_only, expires_at) \
            SELECT $1, id, $2, $3, $4, $6, $7, $8 FROM teams WHERE name = $5 AND state <> 'removed'";
        let (id, suffix) = (random_hex::<6>(), &key[key.len() - 4..]);
        let add = sql!(
            add,
            id,
            hash(key.as_bytes()),
            suffix,
            now(),
            team,
            name,
            is_read_only,
            expires_at
        );
        match self.durable.transact(vec![add_team(team), add]).await?[1] {
            0 => Err(Error::Conflict(format!("the team '{team}' is still being removed"))),
            _ => Ok(()),
        }
    }

    pub async fn has_teams(&self) -> Result<bool> {
        Ok(self.readers.id::<String>(sql!("SELECT id FROM teams LIMIT 1")).await?.is_some())
    }

    /// The form in which a key is stored.
    pub fn hash_of_key(key: &[u8]) -> String {
        hash(key)
    }

    /// A text that changes whenever a key comes, goes or expires, or a team changes its state.
    pub async fn keys_version(&self) -> Result<String> {
        let sql = "SELECT (SELECT COUNT(*) || ' ' || COALESCE(MAX(created_at), 0) FROM api_keys \
            WHERE expires_at IS NULL OR expires_at > $1) \
            || ' ' || COUNT(*) || ' ' || COALESCE(SUM(changes), 0) AS id FROM teams";
        Ok(self.readers.id(sql!(sql, now())).await?.unwrap_or_default())
    }

    /// With those that have expired.
    pub async fn keys(&self) -> Result<Vec<KeyRecord>> {
        self.readers.all(sql!(format!("{SELECT_KEYS} ORDER BY k.created_at")), decode).await
    }

    /// It may have expired.
    pub async fn key(&self, key: &[u8]) -> Result<Option<KeyRecord>> {
        self.readers.one(sql!(format!("{SELECT_KEYS} WHERE k.hash = $1"), hash(key)), decode).await
    }

    pub async fn note_key_use(&self, id: &str) -> Result<()> {
        let sql = sql!("UPDATE api_keys SET last_used_at = $1 WHERE id = $2", now(), id);
        self.quick.run(sql).await.map(drop)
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

fn decode(row: &Row) -> Result<KeyRecord> {
    Ok(KeyRecord {
        id: row.get("id")?,
        team: row.get("team")?,
        team_id: row.get("team_id")?,
        hash: row.get("hash")?,
        suffix: row.get("suffix")?,
        created_at: row.get("created_at")?,
        last_used_at: row.optional("last_used_at")?,
        options: KeyOptions {
            name: row.get("name")?,
            is_read_only: row.get("is_read_only")?,
            expires_at: row.optional("expires_at")?,
        },
    })
}

fn add_team(name: &str) -> Sql {
    let sql = "INSERT INTO teams (id, name, created_at) VALUES ($1, $2, $3) \
        ON CONFLICT (name) DO NOTHING";
    sql!(sql, uuid::Uuid::new_v4().to_string(), name, now())
}

fn hash(key: &[u8]) -> String {
    data_encoding::HEXLOWER.encode(&Sha256::digest(key))
}
