//! What teams use of their quotas.

use std::collections::HashMap;

use jiff::Timestamp;

use crate::artifacts::USES;
use crate::error::Result;
use crate::sql::{Row, Sql, sql};
use crate::{Store, TeamId};

/// Some sandboxes, with their sizes added up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Running {
    pub sandboxes: u64,
    pub cpus: u64,
    pub memory_mib: u64,
}

/// What a team's snapshots took of a node's data folder, when a count began `at` that time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SnapshotCount {
    pub bytes: u64,
    pub files: u64,
    pub at: Timestamp,
}

/// The bytes of a team's that are not on this node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StoredElsewhere {
    pub on_nodes: u64,
    /// What the bucket has, and no node.
    pub in_bucket: u64,
}

/// Files that belong to a team, apart from its snapshots.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TeamFiles {
    /// The folders of templates.
    pub templates: Vec<String>,
    /// The ids in its build cache.
    pub cached: Vec<String>,
}

const RUNNING: &str = "SELECT team_id, COUNT(*) AS sandboxes, CAST(SUM(cpus) AS BIGINT) AS cpus, \
    CAST(SUM(memory_mib) AS BIGINT) AS memory_mib FROM sandboxes WHERE ended_at IS NULL";
const STORED: &str = "SELECT team_id, CAST(SUM(bytes) AS BIGINT) AS bytes FROM team_storage";
const TAGGED: &str = "SELECT builds.team_id, folder FROM builds \
    JOIN template_tags ON build_id = builds.id";

impl Store {
    /// The sandboxes that run or are only idle, on any node. This reads every paused one's row.
    pub async fn running_anywhere(&self) -> Result<HashMap<TeamId, Running>> {
        let sql = format!("{RUNNING} AND (paused IS NULL OR paused LIKE $1) GROUP BY team_id");
        self.by_team(sql!(sql, r#"%"cause":"idle"%"#), running).await
    }

    /// The variants that the sandboxes and snapshots of one team, or of each, keep built.
    pub async fn variants_in_use(
        &self,
        team: Option<&TeamId>,
    ) -> Result<HashMap<TeamId, Vec<String>>> {
        let mut sql = sql!(
            "SELECT DISTINCT t.id AS team_id, v.id FROM baked_templates v CROSS JOIN teams t \
             WHERE v.id LIKE '%@%' AND v.id NOT LIKE '%@own' AND (EXISTS (SELECT 1 FROM sandboxes \
             WHERE team_id = t.id AND build_id = v.build_id AND ended_at IS NULL) OR EXISTS \
             (SELECT 1 FROM snapshot_names WHERE team_id = t.id AND build_id = v.build_id) \
             OR EXISTS (SELECT 1 FROM sandbox_steps WHERE team_id = t.id AND build_id = v.build_id))"
        );
        if let Some(team) = team {
            sql.push(" AND t.id = ", team);
        }
        self.ids_by_team(sql).await
    }

    /// Each team's templates are those that have a tag, their variants, and those that only
    /// sandboxes or snapshots still keep. In a cluster, this node may lack some of them.
    pub async fn team_files(&self) -> Result<HashMap<TeamId, TeamFiles>> {
        let templates = format!(
            "SELECT team_id, folder AS id FROM ({TAGGED}) AS tagged \
             UNION SELECT team_id, build_id FROM ({TAGGED}) AS tagged JOIN baked_templates \
             ON node = $1 AND SUBSTR(id, 1, 36) = folder \
             UNION SELECT team_id, build_id FROM (SELECT DISTINCT team_id, build_id FROM sandboxes \
             WHERE ended_at IS NULL UNION SELECT team_id, build_id FROM snapshot_names \
             UNION SELECT team_id, build_id FROM sandbox_steps WHERE build_id IS NOT NULL) AS kept \
             WHERE build_id NOT IN (SELECT build_id FROM baked_templates)"
        );
        let cached = "SELECT team_id, id FROM build_cache WHERE node = $1";
        let mut files = HashMap::<_, TeamFiles>::new();
        for (team, ids) in self.ids_by_team(sql!(templates, self.node())).await? {
            files.entry(team).or_default().templates = ids;
        }
        for (team, ids) in self.ids_by_team(sql!(cached, self.node())).await? {
            files.entry(team).or_default().cached = ids;
        }
        Ok(files)
    }

    /// Records that a team takes `bytes` of this node's data folder, `snapshots` among them.
    pub async fn put_storage(
        &self,
        team: &TeamId,
        bytes: u64,
        snapshots: SnapshotCount,
    ) -> Result<()> {
        let sql = "INSERT INTO team_storage (node, team_id, bytes, snapshot_bytes, snapshot_files, \
            measured_at) VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (node, team_id) DO UPDATE \
            SET bytes = $3, snapshot_bytes = $4, snapshot_files = $5, measured_at = $6";
        let SnapshotCount { bytes: snapshot_bytes, files, at } = snapshots;
        let sql = sql!(sql, self.node(), team, bytes, snapshot_bytes, files, at);
        self.quick.run(sql).await.map(drop)
    }

    /// What this node last recorded.
    pub async fn snapshot_counts(&self) -> Result<HashMap<TeamId, SnapshotCount>> {
        let sql = sql!("SELECT * FROM team_storage WHERE node = $1", self.node());
        let decode = |row: &Row| {
            let (bytes, files) = (row.get("snapshot_bytes")?, row.get("snapshot_files")?);
            Ok(SnapshotCount { bytes, files, at: row.get("measured_at")? })
        };
        self.by_team(sql, decode).await
    }

    /// The bytes that each team takes of all nodes' data folders.
    pub async fn stored_on_nodes(&self) -> Result<HashMap<TeamId, u64>> {
        self.by_team(sql!(format!("{STORED} GROUP BY team_id")), |row| row.get("bytes")).await
    }

    /// For a cluster's node.
    pub async fn stored_elsewhere(&self) -> Result<HashMap<TeamId, StoredElsewhere>> {
        let sql = "SELECT team_id, in_bucket, GREATEST(on_nodes - COALESCE((SELECT bytes \
            FROM team_storage WHERE node = $1 AND team_id = team_bytes.team_id), 0), 0) AS on_nodes \
            FROM team_bytes";
        let decode = |row: &Row| {
            Ok(StoredElsewhere { on_nodes: row.get("on_nodes")?, in_bucket: row.get("in_bucket")? })
        };
        self.by_team(sql!(sql, self.node()), decode).await
    }

    /// Renews [`StoredElsewhere::in_bucket`] for all nodes. This reads a row for each snapshot.
    pub async fn count_bucket(&self) -> Result<()> {
        let (old, mut new) = (self.stored_elsewhere().await?, self.stored_in_bucket_alone().await?);
        old.keys().for_each(|team| _ = new.entry(team.clone()).or_default());
        new.retain(|team, bytes| old.get(team).is_none_or(|it| it.in_bucket != *bytes));
        for (team, bytes) in new {
            let sql = "INSERT INTO team_bytes VALUES ($1, 0, $2) \
                ON CONFLICT (team_id) DO UPDATE SET in_bucket = $2";
            self.quick.run(sql!(sql, team, bytes)).await?;
        }
        let empty = "DELETE FROM team_bytes WHERE on_nodes = 0 AND in_bucket = 0";
        self.quick.run(sql!(empty)).await.map(drop)
    }

    /// The bytes of each team's files that a cluster's bucket has, and none of its nodes.
    pub async fn stored_in_bucket_alone(&self) -> Result<HashMap<TeamId, u64>> {
        let sql = format!(
            "SELECT team_id, CAST(SUM(bytes) AS BIGINT) AS bytes \
             FROM files JOIN file_sizes ON sized_id = id JOIN \
             (SELECT DISTINCT team_id, file_id FROM parcel_files JOIN \
             ({TAGGED} UNION SELECT team_id, id FROM parcels WHERE team_id IS NOT NULL \
             AND EXISTS (SELECT 1 FROM {USES})) AS owned \
             ON folder = parcel_id \
             WHERE NOT EXISTS (SELECT 1 FROM holders WHERE parcel_id = folder)) AS unheld \
             ON id = file_id WHERE NOT EXISTS (SELECT 1 FROM parcel_files JOIN holders \
             USING (parcel_id) WHERE file_id = files.id) GROUP BY team_id"
        );
        self.by_team(sql!(sql), |row| row.get("bytes")).await
    }

    pub(crate) async fn by_team<T>(
        &self,
        sql: Sql,
        decode: impl Fn(&Row) -> Result<T>,
    ) -> Result<HashMap<TeamId, T>> {
        let rows = self.readers.all(sql, |row| Ok((row.get("team_id")?, decode(row)?))).await?;
        Ok(rows.into_iter().collect())
    }

    async fn ids_by_team(&self, sql: Sql) -> Result<HashMap<TeamId, Vec<String>>> {
        let rows = self.readers.all(sql, |row| Ok((row.get("team_id")?, row.get("id")?))).await?;
        let mut ids = HashMap::<TeamId, Vec<String>>::new();
        rows.into_iter().for_each(|(team, id)| ids.entry(team).or_default().push(id));
        Ok(ids)
    }
}

pub(crate) fn running(row: &Row) -> Result<Running> {
    let (sandboxes, cpus) = (row.get("sandboxes")?, row.get("cpus")?);
    Ok(Running { sandboxes, cpus, memory_mib: row.get("memory_mib")? })
}
