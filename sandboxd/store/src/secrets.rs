//! The secrets that teams have stored for their sandboxes' outbound requests.

use std::collections::BTreeMap;

use jiff::Timestamp;

use crate::error::Result;
use crate::sql::{Json, Row, sql};
use crate::{Cursor, Store, TeamId, now};

const COLUMNS: &str = "id, name, reference, version, metadata, created_at, updated_at";
const BY_ID_OR_NAME: &str = "team_id = $1 AND (id = $2 OR name = $2)";

/// All of a secret but its value.
#[derive(Clone, Debug)]
pub struct SecretRecord {
    pub id: String,
    pub name: String,
    /// What its placeholder names it by. This is its name, unless the placeholder is random.
    pub reference: String,
    pub version: u32,
    pub metadata: BTreeMap<String, String>,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
}

impl Store {
    /// Returns false if the team has a secret of that name.
    pub async fn add_secret(&self, team: &TeamId, it: &SecretRecord, value: &str) -> Result<bool> {
        let sql = format!(
            "INSERT INTO team_secrets (team_id, value, {COLUMNS}) \
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $8) ON CONFLICT (team_id, name) DO NOTHING"
        );
        let (value, metadata) = (self.encrypt_value(value)?, Json(&it.metadata));
        let reference = self.always_encrypt(it.reference.clone())?;
        let sql =
            sql!(sql, team, value, it.id, it.name, reference, it.version, metadata, it.created_at);
        Ok(self.durable.run(sql).await? > 0)
    }

    /// With no metadata, it keeps what it has.
    pub async fn rotate_secret(
        &self,
        team: &TeamId,
        id_or_name: &str,
        value: &str,
        metadata: Option<&BTreeMap<String, String>>,
    ) -> Result<Option<SecretRecord>> {
        let sql = format!(
            "UPDATE team_secrets SET value = $3, metadata = COALESCE($4, metadata), \
             updated_at = $5, version = version + 1 WHERE {BY_ID_OR_NAME} RETURNING {COLUMNS}"
        );
        let sql =
            sql!(sql, team, id_or_name, self.encrypt_value(value)?, metadata.map(Json), now());
        self.durable.one(sql, |row| self.decode_secret(row)).await
    }

    pub async fn remove_secret(
        &self,
        team: &TeamId,
        id_or_name: &str,
    ) -> Result<Option<SecretRecord>> {
        let sql = format!("DELETE FROM team_secrets WHERE {BY_ID_OR_NAME} RETURNING {COLUMNS}");
        self.durable.one(sql!(sql, team, id_or_name), |row| self.decode_secret(row)).await
    }

    pub async fn secret(&self, team: &TeamId, id_or_name: &str) -> Result<Option<SecretRecord>> {
        let sql = format!("SELECT {COLUMNS} FROM team_secrets WHERE {BY_ID_OR_NAME}");
        self.readers.one(sql!(sql, team, id_or_name), |row| self.decode_secret(row)).await
    }

    /// Newest first.
    pub async fn secrets(
        &self,
        team: &TeamId,
        after: Option<&Cursor>,
        limit: u32,
    ) -> Result<Vec<SecretRecord>> {
        let mut sql = sql!(format!("SELECT {COLUMNS} FROM team_secrets WHERE team_id = $1"), team);
        if let Some(last) = after {
            sql.push(" AND (created_at, id) < (", last.started_at).push(", ", &last.id).text += ")";
        }
        sql.push(" ORDER BY created_at DESC, id DESC LIMIT ", limit);
        self.readers.all(sql, |row| self.decode_secret(row)).await
    }

    pub async fn count_secrets(&self, team: &TeamId) -> Result<u32> {
        let sql = "SELECT COUNT(*) AS count FROM team_secrets WHERE team_id = $1";
        self.readers.count(sql!(sql, team)).await
    }

    /// A text that changes whenever one of the team's secrets does.
    pub async fn secrets_version(&self, team: &TeamId) -> Result<String> {
        let sql = "SELECT COUNT(*) || ' ' || COALESCE(SUM(version), 0) || ' ' \
            || COALESCE(MAX(created_at), 0) AS id FROM team_secrets WHERE team_id = $1";
        Ok(self.readers.id(sql!(sql, team)).await?.unwrap_or_default())
    }

    /// The team's secrets whose references are wanted, each with its value.
    pub async fn secret_values(
        &self,
        team: &TeamId,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<Vec<(SecretRecord, String)>> {
        let sql =
            sql!(format!("SELECT value, {COLUMNS} FROM team_secrets WHERE team_id = $1"), team);
        let decode = |row: &Row| {
            let secret = Some(self.decode_secret(row)?).filter(|it| is_wanted(&it.reference));
            secret.map(|secret| Ok((secret, self.decrypt_json(row, "value")?))).transpose()
        };
        Ok(self.readers.all(sql, decode).await?.into_iter().flatten().collect())
    }

    fn encrypt_value(&self, value: &str) -> Result<String> {
        self.always_encrypt(serde_json::to_string(value)?)
    }

    fn decode_secret(&self, row: &Row) -> Result<SecretRecord> {
        Ok(SecretRecord {
            id: row.get("id")?,
            name: row.get("name")?,
            reference: self.decrypt(row.get("reference")?)?,
            version: row.get("version")?,
            metadata: row.json("metadata")?,
            created_at: row.get("created_at")?,
            updated_at: row.get("updated_at")?,
        })
    }
}
