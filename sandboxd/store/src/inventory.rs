//! Says whose each folder and file of a data folder is, and what its owner calls it.

use crate::Store;
use crate::error::Result;
use crate::sql::{Row, sql};

/// Something with a name that keeps files.
#[derive(Clone, Debug, PartialEq)]
pub struct Holding {
    /// The team's name. A stock template has none.
    pub team: Option<String>,
    pub name: String,
    /// The folder of the template that it is or is based on, and that of its snapshot. An entry of
    /// the build cache has the id of its snapshot or of its file as the second.
    pub build_id: Option<String>,
    pub snapshot_id: Option<String>,
    /// For a sandbox that this node runs.
    pub slot: Option<u32>,
}

/// Each list has the oldest first.
#[derive(Debug)]
pub struct Inventory {
    /// What the daemon has captured by itself: stock templates, and other sizes of any template.
    pub captured: Vec<Holding>,
    pub templates: Vec<Holding>,
    pub snapshots: Vec<Holding>,
    pub sandboxes: Vec<Holding>,
    /// Each has the name of its sandbox.
    pub checkpoints: Vec<Holding>,
    pub cached: Vec<Holding>,
    /// Each has its id in the place of a snapshot's.
    pub volumes: Vec<Holding>,
}

impl Store {
    pub async fn inventory(&self) -> Result<Inventory> {
        // The columns are: the name, the build, the snapshot and the slot.
        let read = async |[name, build, snapshot, slot]: [&str; 4], from: &str| {
            let sql = format!(
                "SELECT (SELECT teams.name FROM teams WHERE teams.id = team_id) AS team, \
                 {name} AS label, CAST({build} AS TEXT) AS build, CAST({snapshot} AS TEXT) AS \
                 snapshot, CAST({slot} AS BIGINT) AS own_slot \
                 FROM (SELECT CAST($1 AS TEXT) AS here) AS given CROSS JOIN {from}"
            );
            self.readers.all(sql!(sql, self.node()), decode).await
        };
        let tagged = "name || ':' || tag";
        let captured = "(SELECT *, CAST(NULL AS TEXT) AS team_id FROM baked_templates) AS captured \
            WHERE node = here ORDER BY id";
        let templates = "(SELECT template_tags.*, folder FROM template_tags \
            JOIN builds ON build_id = builds.id) AS tags ORDER BY created_at";
        let slot = "CASE WHEN node = here AND (paused IS NULL OR paused LIKE '%\"is_unsaved\":true%') \
            THEN slot END";
        Ok(Inventory {
            captured: read(["id", "build_id", "NULL", "NULL"], captured).await?,
            templates: read(
                ["name || ':' || LTRIM(tag, '#')", "folder", "NULL", "NULL"],
                templates,
            )
            .await?,
            snapshots: read(
                [tagged, "build_id", "snapshot_id", "NULL"],
                "snapshot_names ORDER BY created_at",
            )
            .await?,
            sandboxes: read(
                ["id", "build_id", "snapshot_id", slot],
                "sandboxes WHERE ended_at IS NULL ORDER BY started_at",
            )
            .await?,
            checkpoints: read(
                ["sandbox_id", "build_id", "snapshot_id", "NULL"],
                "sandbox_steps WHERE snapshot_id IS NOT NULL ORDER BY sandbox_id, number",
            )
            .await?,
            cached: read(["key", "NULL", "id", "NULL"], "build_cache WHERE node = here").await?,
            volumes: read(["name", "NULL", "id", "NULL"], "volumes WHERE name IS NOT NULL").await?,
        })
    }
}

fn decode(row: &Row) -> Result<Holding> {
    Ok(Holding {
        team: row.optional("team")?,
        name: row.get("label")?,
        build_id: row.optional("build")?,
        snapshot_id: row.optional("snapshot")?,
        slot: row.optional("own_slot")?,
    })
}
