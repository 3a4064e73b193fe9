//! The builds of users' templates.
//!
//! ```text
//! waiting --- begin ---> building --- finish ---> ready
//!                            '-------- fail ----> error
//! ```

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::Row;
use sqlx::sqlite::SqliteRow;
use sqlx::types::Json;

use crate::{Store, TeamId, now, optional_time, time};

/// For each template, besides those that have a tag or are under way.
const KEPT_BUILDS: u32 = 100;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, sqlx::Type)]
#[serde(rename_all = "lowercase")]
#[sqlx(rename_all = "lowercase")]
pub enum BuildStatus {
    #[default]
    Waiting,
    Building,
    Ready,
    Error,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct BuildRecord {
    pub id: String,
    pub team: TeamId,
    pub name: String,
    pub status: BuildStatus,
    pub cpus: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
    /// Those that it gets when it is ready.
    pub tags: Vec<String>,
    pub folder: Option<String>,
    pub failed_step: Option<String>,
    pub reason: Option<String>,
    pub created_at: Timestamp,
    pub finished_at: Option<Timestamp>,
}

impl Store {
    /// Creates its template too, if that is new.
    pub async fn add_build(&self, build: &BuildRecord) -> Result<()> {
        let mut transaction = self.durable.begin().await?;
        for sql in [
            "INSERT INTO user_templates (team_id, name, created_at, build_count) \
             VALUES ($1, $2, $3, 1) ON CONFLICT (team_id, name) \
             DO UPDATE SET build_count = user_templates.build_count + 1",
            "INSERT INTO builds (team_id, name, created_at, id, status, cpus, memory_mib, \
             disk_mib, tags) VALUES ($1, $2, $3, $4, 'waiting', $5, $6, $7, $8)",
            "DELETE FROM builds WHERE team_id = $1 AND name = $2 AND status <> 'building' \
             AND id NOT IN (SELECT build_id FROM template_tags WHERE team_id = $1 AND name = $2) \
             AND id NOT IN (SELECT id FROM builds WHERE team_id = $1 AND name = $2 \
             ORDER BY created_at DESC LIMIT $9)",
        ] {
            sqlx::query(sql)
                .bind(&build.team)
                .bind(&build.name)
                .bind(build.created_at.as_microsecond())
                .bind(&build.id)
                .bind(build.cpus)
                .bind(build.memory_mib)
                .bind(build.disk_mib)
                .bind(Json(&build.tags))
                .bind(KEPT_BUILDS)
                .execute(&mut *transaction)
                .await?;
        }
        Ok(transaction.commit().await?)
    }

    pub async fn build(&self, team: &TeamId, name: &str, id: &str) -> Result<Option<BuildRecord>> {
        let query =
            sqlx::query("SELECT * FROM builds WHERE team_id = $1 AND name = $2 AND id = $3");
        query
            .bind(team)
            .bind(name)
            .bind(id)
            .fetch_optional(&self.readers)
            .await?
            .as_ref()
            .map(decode)
            .transpose()
    }

    /// Newest first.
    pub async fn builds(&self, team: &TeamId, name: &str) -> Result<Vec<BuildRecord>> {
        let query = sqlx::query(
            "SELECT * FROM builds WHERE team_id = $1 AND name = $2 \
             ORDER BY created_at DESC, id DESC",
        );
        query.bind(team).bind(name).fetch_all(&self.readers).await?.iter().map(decode).collect()
    }

    /// False if it has been begun before.
    pub async fn begin_build(&self, id: &str) -> Result<bool> {
        let query = sqlx::query(
            "UPDATE builds SET status = 'building' WHERE id = $1 AND status = 'waiting'",
        );
        Ok(query.bind(id).execute(&self.durable).await?.rows_affected() > 0)
    }

    /// The folder must be synced before this. A tag stays with a build that was asked for later.
    pub async fn finish_build(
        &self,
        build: &BuildRecord,
        folder: &str,
        fingerprint: &str,
    ) -> Result<()> {
        let (mut transaction, at) = (self.durable.begin().await?, now().as_microsecond());
        sqlx::query(
            "UPDATE builds SET status = 'ready', folder = $2, fingerprint = $3, \
            finished_at = $4 WHERE id = $1",
        )
        .bind(&build.id)
        .bind(folder)
        .bind(fingerprint)
        .bind(at)
        .execute(&mut *transaction)
        .await?;
        for tag in &build.tags {
            sqlx::query(
                "INSERT INTO template_tags (team_id, name, tag, build_id, created_at) \
                 SELECT team_id, name, $2, id, $3 FROM builds WHERE id = $1 \
                 ON CONFLICT (team_id, name, tag) DO UPDATE SET build_id = $1, created_at = $3 \
                 WHERE (SELECT created_at FROM builds WHERE id = template_tags.build_id) <= $4",
            )
            .bind(&build.id)
            .bind(tag)
            .bind(at)
            .bind(build.created_at.as_microsecond())
            .execute(&mut *transaction)
            .await?;
        }
        Ok(transaction.commit().await?)
    }

    /// With no id, every build that is under way. Its step is the one that it last logged.
    pub async fn fail_builds(&self, id: Option<&str>, reason: &str) -> Result<()> {
        let sql = "UPDATE builds SET status = 'error', reason = $2, finished_at = $3, \
            failed_step = (SELECT step FROM build_logs WHERE build_id = builds.id \
            ORDER BY number DESC LIMIT 1) WHERE status = 'building' AND id = COALESCE($1, id)";
        sqlx::query(sql)
            .bind(id)
            .bind(reason)
            .bind(now().as_microsecond())
            .execute(&self.durable)
            .await?;
        Ok(())
    }

    /// The folder of one of the team's builds that has a tag and this fingerprint.
    pub async fn folder_like(&self, team: &TeamId, fingerprint: &str) -> Result<Option<String>> {
        let sql = "SELECT folder FROM builds JOIN template_tags ON build_id = id \
            WHERE builds.team_id = $1 AND fingerprint = $2 ORDER BY builds.created_at DESC LIMIT 1";
        Ok(sqlx::query_scalar(sql)
            .bind(team)
            .bind(fingerprint)
            .fetch_optional(&self.readers)
            .await?)
    }
}

pub(crate) fn decode(row: &SqliteRow) -> Result<BuildRecord> {
    Ok(BuildRecord {
        id: row.try_get("id")?,
        team: row.try_get("team_id")?,
        name: row.try_get("name")?,
        status: row.try_get("status")?,
        cpus: row.try_get("cpus")?,
        memory_mib: row.try_get("memory_mib")?,
        disk_mib: row.try_get("disk_mib")?,
        tags: row.try_get::<Json<_>, _>("tags")?.0,
        folder: row.try_get("folder")?,
        failed_step: row.try_get("failed_step")?,
        reason: row.try_get("reason")?,
        created_at: time(row, "created_at")?,
        finished_at: optional_time(row, "finished_at")?,
    })
}
