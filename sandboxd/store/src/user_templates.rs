//! Users' templates, and the tags that say which build serves.

use std::collections::HashSet;

use anyhow::Result;
use jiff::Timestamp;
use sqlx::Row;
use sqlx::sqlite::SqliteRow;

use crate::{BuildRecord, Cursor, Store, TeamId, builds, now, optional_time, time};

#[derive(Clone, Debug, Default)]
pub struct UserTemplate {
    pub name: String,
    pub created_at: Timestamp,
    pub spawned_at: Option<Timestamp>,
    pub spawn_count: i64,
    pub build_count: i64,
}

#[derive(Clone, Debug)]
pub struct TagRecord {
    pub tag: String,
    pub build_id: String,
    pub created_at: Timestamp,
}

impl Store {
    pub async fn user_template(&self, team: &TeamId, name: &str) -> Result<Option<UserTemplate>> {
        let query = sqlx::query("SELECT * FROM user_templates WHERE team_id = $1 AND name = $2");
        query
            .bind(team)
            .bind(name)
            .fetch_optional(&self.readers)
            .await?
            .as_ref()
            .map(decode)
            .transpose()
    }

    /// Newest first.
    pub async fn user_templates(
        &self,
        team: &TeamId,
        after: Option<Cursor>,
        limit: u32,
    ) -> Result<Vec<UserTemplate>> {
        let (at, name) = after
            .map_or((i64::MAX, String::new()), |last| (last.started_at.as_microsecond(), last.id));
        let sql = "SELECT * FROM user_templates WHERE team_id = $1 \
            AND (created_at, name) < ($2, $3) ORDER BY created_at DESC, name DESC LIMIT $4";
        sqlx::query(sql)
            .bind(team)
            .bind(at)
            .bind(name)
            .bind(limit)
            .fetch_all(&self.readers)
            .await?
            .iter()
            .map(decode)
            .collect()
    }

    /// With its builds, their logs and its tags. False if there was none.
    pub async fn delete_user_template(&self, team: &TeamId, name: &str) -> Result<bool> {
        let query = sqlx::query("DELETE FROM user_templates WHERE team_id = $1 AND name = $2");
        Ok(query.bind(team).bind(name).execute(&self.durable).await?.rows_affected() > 0)
    }

    pub async fn note_spawn(&self, team: &TeamId, name: &str) -> Result<()> {
        let sql = "UPDATE user_templates SET spawn_count = spawn_count + 1, spawned_at = $3 \
            WHERE team_id = $1 AND name = $2";
        sqlx::query(sql)
            .bind(team)
            .bind(name)
            .bind(now().as_microsecond())
            .execute(&self.quick)
            .await?;
        Ok(())
    }

    /// A team's templates and tags, together.
    pub async fn count_names(&self, team: &TeamId) -> Result<u32> {
        let sql = "SELECT (SELECT COUNT(*) FROM user_templates WHERE team_id = $1) + \
            (SELECT COUNT(*) FROM template_tags WHERE team_id = $1)";
        Ok(sqlx::query_scalar(sql).bind(team).fetch_one(&self.readers).await?)
    }

    pub async fn tags(&self, team: &TeamId, name: &str) -> Result<Vec<TagRecord>> {
        let query = sqlx::query(
            "SELECT * FROM template_tags WHERE team_id = $1 AND name = $2 ORDER BY tag",
        );
        let decode = |row: &SqliteRow| {
            Ok(TagRecord {
                tag: row.try_get("tag")?,
                build_id: row.try_get("build_id")?,
                created_at: time(row, "created_at")?,
            })
        };
        query.bind(team).bind(name).fetch_all(&self.readers).await?.iter().map(decode).collect()
    }

    /// The id of a build that has a tag serves as a tag too.
    pub async fn tagged_build(
        &self,
        team: &TeamId,
        name: &str,
        tag: &str,
    ) -> Result<Option<BuildRecord>> {
        let sql = "SELECT * FROM builds WHERE id = (SELECT build_id FROM template_tags \
            WHERE team_id = $1 AND name = $2 AND $3 IN (tag, build_id) \
            ORDER BY tag = $3 DESC LIMIT 1)";
        sqlx::query(sql)
            .bind(team)
            .bind(name)
            .bind(tag)
            .fetch_optional(&self.readers)
            .await?
            .as_ref()
            .map(builds::decode)
            .transpose()
    }

    /// False if the build has lost its last tag, and with it its folder.
    pub async fn add_tags(&self, build_id: &str, tags: &[String]) -> Result<bool> {
        let (mut transaction, mut is_there) = (self.durable.begin().await?, true);
        for tag in tags {
            let query = sqlx::query(
                "INSERT INTO template_tags (team_id, name, tag, build_id, created_at) SELECT \
                 DISTINCT team_id, name, $2, build_id, $3 FROM template_tags WHERE build_id = $1 \
                 ON CONFLICT (team_id, name, tag) DO UPDATE SET build_id = $1, created_at = $3",
            );
            is_there &= query
                .bind(build_id)
                .bind(tag)
                .bind(now().as_microsecond())
                .execute(&mut *transaction)
                .await?
                .rows_affected()
                > 0;
        }
        transaction.commit().await?;
        Ok(is_there)
    }

    /// False if there was none.
    pub async fn remove_tag(&self, team: &TeamId, name: &str, tag: &str) -> Result<bool> {
        let query =
            sqlx::query("DELETE FROM template_tags WHERE team_id = $1 AND name = $2 AND tag = $3");
        Ok(query.bind(team).bind(name).bind(tag).execute(&self.durable).await?.rows_affected() > 0)
    }

    pub async fn tagged_folders(&self) -> Result<HashSet<String>> {
        self.ids("SELECT DISTINCT folder FROM builds JOIN template_tags ON build_id = id").await
    }
}

fn decode(row: &SqliteRow) -> Result<UserTemplate> {
    Ok(UserTemplate {
        name: row.try_get("name")?,
        created_at: time(row, "created_at")?,
        spawned_at: optional_time(row, "spawned_at")?,
        spawn_count: row.try_get("spawn_count")?,
        build_count: row.try_get("build_count")?,
    })
}
