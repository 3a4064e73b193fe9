//! Teams and their API keys.

use anyhow::Result;
use jiff::Timestamp;
use sha2::{Digest, Sha256};

use crate::{Store, now, random_hex};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, sqlx::Type)]
#[sqlx(transparent)]
pub struct TeamId(String);

#[derive(Clone, Debug)]
pub struct KeyRecord {
    pub id: String,
    pub team: String,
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

impl Store {
    /// A new key, in the form that E2B's older clients insist on. It is valid once it is added.
    pub fn generate_key() -> String {
        format!("e2b_{}", random_hex::<20>())
    }

    /// Gives `key` to the team of that name, which is created if it is new.
    pub async fn add_key(&self, team: &str, key: &str) -> Result<()> {
        let mut transaction = self.durable.begin().await?;
        sqlx::query(
            "INSERT INTO teams (id, name, created_at) VALUES ($1, $2, $3) \
            ON CONFLICT (name) DO NOTHING",
        )
        .bind(uuid::Uuid::new_v4().to_string())
        .bind(team)
        .bind(now().as_microsecond())
        .execute(&mut *transaction)
        .await?;
        sqlx::query(
            "INSERT INTO api_keys (id, team_id, hash, suffix, created_at) \
             SELECT $1, id, $2, $3, $4 FROM teams WHERE name = $5",
        )
        .bind(random_hex::<6>())
        .bind(hash(key.as_bytes()))
        .bind(&key[key.len() - 4..])
        .bind(now().as_microsecond())
        .bind(team)
        .execute(&mut *transaction)
        .await?;
        Ok(transaction.commit().await?)
    }

    pub async fn has_teams(&self) -> Result<bool> {
        Ok(sqlx::query("SELECT 1 FROM teams LIMIT 1")
            .fetch_optional(&self.readers)
            .await?
            .is_some())
    }

    pub async fn team_of_key(&self, key: &[u8]) -> Result<Option<TeamId>> {
        let query =
            sqlx::query_scalar("SELECT team_id FROM api_keys WHERE hash = $1").bind(hash(key));
        Ok(query.fetch_optional(&self.readers).await?)
    }

    pub async fn keys(&self) -> Result<Vec<KeyRecord>> {
        let rows: Vec<(String, String, String, i64)> = sqlx::query_as(
            "SELECT k.id, t.name, k.suffix, k.created_at FROM api_keys k \
             JOIN teams t ON t.id = k.team_id ORDER BY k.created_at",
        )
        .fetch_all(&self.readers)
        .await?;
        let records = rows.into_iter().map(|(id, team, suffix, created_at)| {
            Ok(KeyRecord { id, team, suffix, created_at: Timestamp::from_microsecond(created_at)? })
        });
        records.collect()
    }

    /// False if there was no such key.
    pub async fn remove_key(&self, id: &str) -> Result<bool> {
        let done = sqlx::query("DELETE FROM api_keys WHERE id = $1")
            .bind(id)
            .execute(&self.durable)
            .await?;
        Ok(done.rows_affected() > 0)
    }
}

fn hash(key: &[u8]) -> String {
    data_encoding::HEXLOWER.encode(&Sha256::digest(key))
}
