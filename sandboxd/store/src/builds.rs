//! The builds of users' templates.
//!
//! ```text
//! waiting --- begin ---> building --- finish ---> ready
//!                            '-------- fail ----> error
//! ```

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::sql::{Json, Row, Sql, sql};
use crate::{Store, TeamId, now};

/// How many builds are kept for each template, besides those that have a tag or are under way.
const KEPT_BUILDS: u32 = 100;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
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
    /// The tags that it gets when it is ready.
    pub tags: Vec<String>,
    pub folder: Option<String>,
    pub failed_step: Option<String>,
    pub reason: Option<String>,
    pub created_at: Timestamp,
    pub finished_at: Option<Timestamp>,
}

/// A failed build's step is the one that it last logged.
pub(crate) const FAIL: &str = "UPDATE builds SET status = 'error', reason = $1, finished_at = $2, \
    failed_step = (SELECT step FROM build_logs WHERE build_id = builds.id \
    ORDER BY number DESC LIMIT 1) WHERE status = 'building'";

impl Store {
    /// Creates its template too, if that is new.
    pub async fn add_build(&self, build: &BuildRecord) -> Result<()> {
        let BuildRecord { team, name, created_at, id, cpus, memory_mib, disk_mib, .. } = build;
        let template = "INSERT INTO user_templates (team_id, name, created_at, build_count) \
            VALUES ($1, $2, $3, 1) ON CONFLICT (team_id, name) \
            DO UPDATE SET build_count = user_templates.build_count + 1";
        let insert = "INSERT INTO builds (team_id, name, created_at, id, status, cpus, \
            memory_mib, disk_mib, tags) VALUES ($1, $2, $3, $4, 'waiting', $5, $6, $7, $8)";
        let trim = "DELETE FROM builds WHERE team_id = $1 AND name = $2 AND status <> 'building' \
            AND id NOT IN (SELECT build_id FROM template_tags WHERE team_id = $1 AND name = $2) \
            AND id NOT IN (SELECT id FROM builds WHERE team_id = $1 AND name = $2 \
            ORDER BY created_at DESC LIMIT $3)";
        let statements = vec![
            sql!(template, team, name, created_at),
            sql!(insert, team, name, created_at, id, cpus, memory_mib, disk_mib, Json(&build.tags)),
            sql!(trim, team, name, KEPT_BUILDS),
        ];
        self.durable.transact(statements).await.map(drop)
    }

    pub async fn build(&self, team: &TeamId, name: &str, id: &str) -> Result<Option<BuildRecord>> {
        let sql = "SELECT * FROM builds WHERE team_id = $1 AND name = $2 AND id = $3";
        self.readers.one(sql!(sql, team, name, id), decode).await
    }

    /// Newest first.
    pub async fn builds(&self, team: &TeamId, name: &str) -> Result<Vec<BuildRecord>> {
        let sql = "SELECT * FROM builds WHERE team_id = $1 AND name = $2 \
            ORDER BY created_at DESC, id DESC";
        self.readers.all(sql!(sql, team, name), decode).await
    }

    /// Marks the build as running on this node. Returns false if it has been begun before.
    pub async fn begin_build(&self, id: &str) -> Result<bool> {
        let sql = "UPDATE builds SET status = 'building', node = $2 \
            WHERE id = $1 AND status = 'waiting'";
        Ok(self.durable.run(sql!(sql, id, self.node())).await? > 0)
    }

    /// The folder must be synced before this. A tag stays with a build that was asked for later.
    pub async fn finish_build(
        &self,
        build: &BuildRecord,
        folder: &str,
        fingerprint: &str,
    ) -> Result<()> {
        let finish = "UPDATE builds SET status = 'ready', folder = $2, fingerprint = $3, \
            finished_at = $4 WHERE id = $1 AND status <> 'error'";
        let tag = "INSERT INTO template_tags (team_id, name, tag, build_id, created_at) \
            SELECT team_id, name, $2, id, $3 FROM builds WHERE id = $1 AND status = 'ready' \
            ON CONFLICT (team_id, name, tag) DO UPDATE SET build_id = $1, created_at = $3 \
            WHERE (SELECT created_at FROM builds WHERE id = template_tags.build_id) <= $4";
        let keep_if_overtaken = "INSERT INTO template_tags (team_id, name, tag, build_id, \
            created_at) SELECT team_id, name, '#' || id, id, $2 FROM builds WHERE id = $1 AND \
            status = 'ready' AND NOT EXISTS (SELECT 1 FROM template_tags WHERE build_id = $1)";
        let at = now();
        let mut statements = vec![sql!(finish, build.id, folder, fingerprint, at)];
        for it in &build.tags {
            statements.push(keep_replaced(&build.id, it));
            statements.push(sql!(tag, build.id, it, at, build.created_at));
        }
        statements.push(sql!(keep_if_overtaken, build.id, at));
        self.durable.transact(statements).await.map(drop)
    }

    /// Marks a build as failed. With no id, it marks every build that is under way on this node.
    pub async fn fail_builds(&self, id: Option<&str>, reason: &str) -> Result<()> {
        let sql = format!("{FAIL} AND node = $3 AND id = COALESCE($4, id)");
        self.durable.run(sql!(sql, reason, now(), self.node(), id)).await.map(drop)
    }

    /// The folder of one of the team's builds that has a tag and this fingerprint.
    pub async fn folder_like(&self, team: &TeamId, fingerprint: &str) -> Result<Option<String>> {
        let sql = "SELECT folder AS id FROM builds JOIN template_tags ON build_id = builds.id \
            WHERE builds.team_id = $1 AND fingerprint = $2 ORDER BY builds.created_at DESC LIMIT 1";
        self.readers.id(sql!(sql, team, fingerprint)).await
    }
}

/// Comes before `tag` is given to a build. The one that has it now gets its hidden tag.
pub(crate) fn keep_replaced(build_id: &str, tag: &str) -> Sql {
    let sql = "INSERT INTO template_tags (team_id, name, tag, build_id, created_at) \
        SELECT team_id, name, '#' || build_id, build_id, $3 FROM template_tags \
        WHERE (team_id, name) IN (SELECT team_id, name FROM builds WHERE id = $1) AND tag = $2 \
        AND build_id <> $1 ON CONFLICT (team_id, name, tag) DO UPDATE SET created_at = $3";
    sql!(sql, build_id, tag, now())
}

pub(crate) fn decode(row: &Row) -> Result<BuildRecord> {
    Ok(BuildRecord {
        id: row.get("id")?,
        team: row.get("team_id")?,
        name: row.get("name")?,
        status: serde_json::from_value(row.get::<String>("status")?.into())?,
        cpus: row.get("cpus")?,
        memory_mib: row.get("memory_mib")?,
        disk_mib: row.get("disk_mib")?,
        tags: row.json("tags")?,
        folder: row.optional("folder")?,
        failed_step: row.optional("failed_step")?,
        reason: row.optional("reason")?,
        created_at: row.get("created_at")?,
        finished_at: row.optional("finished_at")?,
    })
}
