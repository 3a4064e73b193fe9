//! Teams' API keys.

use jiff::Timestamp;
use sha2::{Digest, Sha256};

use crate::error::{Error, Result};
use crate::sql::{Row, Sql, sql};
use crate::{Actor, Event, Store, TeamId, now, random_hex};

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
    /// Whether it may make, rename and remove its team's keys.
    pub is_admin: bool,
    pub expires_at: Option<Timestamp>,
}

const SELECT_KEYS: &str = "SELECT k.id, k.team_id, k.hash, k.suffix, k.created_at, k.last_used_at, \
    k.name, k.is_read_only, k.is_admin, k.expires_at, t.name AS team FROM api_keys k JOIN teams t ON t.id = k.team_id";

impl Store {
    /// A new key, in the form that E2B's older clients insist on. It is valid once it is added.
    pub fn generate_key() -> String {
        format!("e2b_{}", random_hex::<20>())
    }

    /// Gives `key` to the team of that name, which is created if it is new.
    pub async fn add_key(&self, team: &str, key: &str) -> Result<()> {
        self.add_key_with(team, key, KeyOptions::default(), None).await.map(drop)
    }

    /// `by` is the key that has asked for it, if any has.
    pub async fn add_key_with(
        &self,
        team: &str,
        key: &str,
        options: KeyOptions,
        by: Option<Actor>,
    ) -> Result<KeyRecord> {
        self.durable.run(add_team(team)).await?;
        let removing = || Error::Conflict(format!("the team '{team}' is still being removed"));
        let record = KeyRecord {
            id: random_hex::<6>(),
            team: team.into(),
            team_id: self.team_named(team).await?.ok_or_else(removing)?.id,
            hash: hash(key.as_bytes()),
            suffix: key[key.len() - 4..].into(),
            created_at: now(),
            last_used_at: None,
            options,
        };
        let KeyRecord { id, team_id, hash, suffix, created_at, options, .. } = &record;
        let KeyOptions { name, is_read_only, is_admin, expires_at } = options;
        let add = "INSERT INTO api_keys \
            (id, team_id, hash, suffix, created_at, name, is_read_only, is_admin, expires_at) \
            SELECT $1, id, $2, $3, $4, $6, $7, $8, $9 FROM teams \
            WHERE id = $5 AND state <> 'removed'";
        let add = sql!(
            add,
            id,
            hash,
            suffix,
            created_at,
            team_id,
            name,
            is_read_only,
            is_admin,
            expires_at
        );
        match self.change_key(vec![add], &record, "team.key.created", by).await? {
            true => Ok(record),
            false => Err(removing()),
        }
    }

    /// Runs the statements, and records the change with them. Says whether the last one has changed
    /// a row.
    async fn change_key(
        &self,
        mut statements: Vec<Sql>,
        key: &KeyRecord,
        kind: &str,
        by: Option<Actor>,
    ) -> Result<bool> {
        let KeyOptions { name, is_read_only, is_admin, expires_at } = &key.options;
        let data = serde_json::json!({
            "key_id": key.id,
            "name": name,
            "read_only": is_read_only,
            "admin": is_admin,
            "expires_at": expires_at,
        });
        let last = statements.len() - 1;
        statements.extend(self.inserts_of(&[Event::new(&key.team_id, "", kind, data).by(by)]));
        Ok(self.durable.transact(statements).await?[last] > 0)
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

    pub async fn key_by_id(&self, id: &str) -> Result<Option<KeyRecord>> {
        self.readers.one(sql!(format!("{SELECT_KEYS} WHERE k.id = $1"), id), decode).await
    }

    /// Gives it the name that the record has.
    pub async fn rename_key(&self, key: &KeyRecord, by: Option<Actor>) -> Result<()> {
        let note = sql!("UPDATE teams SET changes = changes + 1 WHERE id = $1", key.team_id);
        let rename = sql!("UPDATE api_keys SET name = $2 WHERE id = $1", key.id, key.options.name);
        self.change_key(vec![note, rename], key, "team.key.renamed", by).await.map(drop)
    }

    /// False if there was no such key.
    pub async fn remove_key(&self, id: &str, by: Option<Actor>) -> Result<bool> {
        let Some(key) = self.key_by_id(id).await? else {
            return Ok(false);
        };
        let note = "UPDATE teams SET has_removed_key = TRUE, changes = changes + 1 WHERE id = $1";
        let remove = sql!("DELETE FROM api_keys WHERE id = $1", id);
        self.change_key(vec![sql!(note, key.team_id), remove], &key, "team.key.removed", by).await
    }
}

pub fn check_key_name(name: &str) -> Result<(), &'static str> {
    let is_valid = name.len() <= 128 && !name.contains(char::is_control);
    is_valid.then_some(()).ok_or("a key's name has at most 128 bytes, and no control characters")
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
            is_admin: row.get("is_admin")?,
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
