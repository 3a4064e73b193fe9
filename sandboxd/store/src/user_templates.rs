//! Users' templates, and the tags that say which build serves.
//!
//! Harnesses start sandboxes from `name:<build id>` while others build that name again. So a build
//! that loses a tag to another gets a hidden one for a while, which is `#` and its id.

use std::collections::HashSet;

use jiff::{SignedDuration, Timestamp};

use crate::error::Result;
use crate::sql::{Json, Row, sql};
use crate::{BuildRecord, Cursor, Store, TeamId, builds, now};

/// For how long a replaced build is kept, and how many of one template's are.
const REPLACED_LIFETIME: SignedDuration = SignedDuration::from_hours(24);
const KEPT_REPLACED: u32 = 10;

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
        let sql = "SELECT * FROM user_templates WHERE team_id = $1 AND name = $2";
        self.readers.one(sql!(sql, team, name), decode).await
    }

    /// Newest first.
    pub async fn user_templates(
        &self,
        team: &TeamId,
        after: Option<Cursor>,
        limit: u32,
    ) -> Result<Vec<UserTemplate>> {
        let (at, name) =
            after.map_or((Timestamp::MAX, String::new()), |last| (last.started_at, last.id));
        let sql = "SELECT * FROM user_templates WHERE team_id = $1 \
            AND (created_at, name) < ($2, $3) ORDER BY created_at DESC, name DESC LIMIT $4";
        self.readers.all(sql!(sql, team, at, name, limit), decode).await
    }

    /// Deletes a template with its builds, their logs and its tags. Returns false if there was
    /// none.
    pub async fn delete_user_template(&self, team: &TeamId, name: &str) -> Result<bool> {
        let sql = "DELETE FROM user_templates WHERE team_id = $1 AND name = $2";
        Ok(self.durable.run(sql!(sql, team, name)).await? > 0)
    }

    pub async fn note_spawns(&self, team: &TeamId, name: &str, count: u32) -> Result<()> {
        let sql = "UPDATE user_templates SET spawn_count = spawn_count + $4, spawned_at = $3 \
            WHERE team_id = $1 AND name = $2";
        self.quick.run(sql!(sql, team, name, now(), count)).await.map(drop)
    }

    /// A team's templates and tags, together.
    pub async fn count_names(&self, team: &TeamId) -> Result<u32> {
        let sql = "SELECT (SELECT COUNT(*) FROM user_templates WHERE team_id = $1) + \
            (SELECT COUNT(*) FROM template_tags WHERE team_id = $1 AND tag NOT LIKE '#%') AS count";
        self.readers.count(sql!(sql, team)).await
    }

    /// The names of a team's templates and snapshots, without their tags.
    pub async fn names(&self, team: &TeamId) -> Result<Vec<String>> {
        let sql = "SELECT name AS id FROM user_templates WHERE team_id = $1 \
            UNION SELECT name FROM snapshot_names WHERE team_id = $1";
        self.readers.ids(sql!(sql, team)).await
    }

    pub async fn has_name(&self, team: &TeamId, name: &str) -> Result<bool> {
        let sql = "SELECT name AS id FROM user_templates WHERE team_id = $1 AND name = $2 \
            UNION SELECT name FROM snapshot_names WHERE team_id = $1 AND name = $2";
        Ok(self.readers.id::<String>(sql!(sql, team, name)).await?.is_some())
    }

    pub async fn tags(&self, team: &TeamId, name: &str) -> Result<Vec<TagRecord>> {
        let sql = "SELECT * FROM template_tags WHERE team_id = $1 AND name = $2 \
            AND tag NOT LIKE '#%' ORDER BY tag";
        let decode = |row: &Row| {
            Ok(TagRecord {
                tag: row.get("tag")?,
                build_id: row.get("build_id")?,
                created_at: row.get("created_at")?,
            })
        };
        self.readers.all(sql!(sql, team, name), decode).await
    }

    /// The id of a build that has a tag, even a hidden one, serves as a tag too.
    pub async fn tagged_build(
        &self,
        team: &TeamId,
        name: &str,
        tag: &str,
    ) -> Result<Option<BuildRecord>> {
        let sql = "SELECT * FROM builds WHERE id = (SELECT build_id FROM template_tags \
            WHERE team_id = $1 AND name = $2 AND $3 IN (tag, build_id) \
            ORDER BY tag = $3 DESC LIMIT 1)";
        self.readers.one(sql!(sql, team, name, tag), builds::decode).await
    }

    /// Returns false if the build has lost its last tag meanwhile, and with it its folder.
    pub async fn add_tags(&self, build_id: &str, tags: &[String]) -> Result<bool> {
        let sql = "INSERT INTO template_tags (team_id, name, tag, build_id, created_at) SELECT \
            DISTINCT team_id, name, $2, build_id, $3 FROM template_tags WHERE build_id = $1 \
            ON CONFLICT (team_id, name, tag) DO UPDATE SET build_id = $1, created_at = $3";
        let kept = tags.iter().map(|tag| builds::keep_replaced(build_id, tag));
        let added = tags.iter().map(|tag| sql!(sql, build_id, tag, now()));
        Ok(!self.durable.transact(kept.chain(added).collect()).await?[tags.len()..].contains(&0))
    }

    /// False if there was none.
    pub async fn remove_tag(&self, team: &TeamId, name: &str, tag: &str) -> Result<bool> {
        let sql = "DELETE FROM template_tags WHERE team_id = $1 AND name = $2 \
            AND tag IN ($3, '#' || $3)";
        Ok(self.durable.run(sql!(sql, team, name, tag)).await? > 0)
    }

    /// Lets go of the replaced builds that are too old or too many.
    pub async fn trim_replaced_builds(&self) -> Result<()> {
        let sql = "DELETE FROM template_tags WHERE tag LIKE '#%' AND (created_at < $1 OR build_id \
            IN (SELECT build_id FROM (SELECT build_id, ROW_NUMBER() OVER (PARTITION BY team_id, \
            name ORDER BY created_at DESC) AS place FROM template_tags WHERE tag LIKE '#%') AS \
            replaced WHERE place > $2))";
        self.durable.run(sql!(sql, now() - REPLACED_LIFETIME, KEPT_REPLACED)).await.map(drop)
    }

    /// Of these folders, those whose builds have a tag. In a cluster, this node must have them too.
    pub async fn tagged_among(&self, folders: &[String]) -> Result<HashSet<String>> {
        let sql = format!(
            "SELECT value AS id FROM {} WHERE EXISTS (SELECT 1 FROM builds JOIN template_tags \
             ON build_id = builds.id WHERE folder = value AND ($1 = '' OR EXISTS \
             (SELECT 1 FROM holders WHERE parcel_id = value AND holders.node = $1)))",
            self.values_of("$2")
        );
        self.readers.ids(sql!(sql, self.node(), Json(folders))).await
    }
}

fn decode(row: &Row) -> Result<UserTemplate> {
    Ok(UserTemplate {
        name: row.get("name")?,
        created_at: row.get("created_at")?,
        spawned_at: row.optional("spawned_at")?,
        spawn_count: row.get("spawn_count")?,
        build_count: row.get("build_count")?,
    })
}
