//! The answers to requests that may be repeated with the same `Idempotency-Key`.

use jiff::Timestamp;

use crate::error::Result;
use crate::sql::{Row, sql};
use crate::{Store, TeamId, now};

#[derive(Debug)]
pub struct EarlierRequest {
    pub digest: String,
    /// None while it is under way.
    pub answer: Option<String>,
}

impl Store {
    /// Takes the key until `expires_at`, unless an earlier request has it. Then it returns that.
    pub async fn claim_request(
        &self,
        team: &TeamId,
        key: &str,
        digest: &str,
        expires_at: Timestamp,
    ) -> Result<Option<EarlierRequest>> {
        let claim = "INSERT INTO idempotent_requests AS old VALUES ($1, $2, $3, NULL, $4) \
            ON CONFLICT (team_id, idempotency_key) DO UPDATE SET digest = $3, answer = NULL, \
            expires_at = $4 WHERE old.expires_at <= $5";
        if self.durable.run(sql!(claim, team, key, digest, expires_at, now())).await? > 0 {
            return Ok(None);
        }
        let read = "SELECT * FROM idempotent_requests WHERE team_id = $1 AND idempotency_key = $2";
        let decode = |row: &Row| {
            let answer = row.optional("answer")?.map(|it| self.decrypt(it)).transpose()?;
            Ok(EarlierRequest { digest: row.get("digest")?, answer })
        };
        let earlier = self.durable.one(sql!(read, team, key), decode).await?;
        // If it has just gone, the caller asks again as for one that is under way.
        Ok(earlier.or(Some(EarlierRequest { digest: digest.into(), answer: None })))
    }

    /// With no answer, this only says how long the key stays taken.
    pub async fn update_request(
        &self,
        team: &TeamId,
        key: &str,
        answer: Option<String>,
        expires_at: Timestamp,
    ) -> Result<()> {
        let sql = "UPDATE idempotent_requests SET answer = $3, expires_at = $4 \
            WHERE team_id = $1 AND idempotency_key = $2 AND answer IS NULL";
        let answer = answer.map(|json| self.encrypt(json));
        self.durable.run(sql!(sql, team, key, answer, expires_at)).await.map(drop)
    }

    pub async fn forget_expired_requests(&self) -> Result<()> {
        let sql = sql!("DELETE FROM idempotent_requests WHERE expires_at <= $1", now());
        self.quick.run(sql).await.map(drop)
    }
}
