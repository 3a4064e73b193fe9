//! The templates that the daemon captures by itself: the stock ones, and any template in another
//! size. Each node has rows of its own in `baked_templates`, which may name the same builds.

use crate::Store;
use crate::error::Result;
use crate::sql::{Row, sql};

#[derive(Clone, Debug)]
pub struct TemplateRecord {
    pub id: String,
    pub build_id: String,
    pub fingerprint: String,
}

impl Store {
    pub async fn template(&self, id: &str) -> Result<Option<TemplateRecord>> {
        let sql = "SELECT * FROM baked_templates WHERE node = $1 AND id = $2";
        self.readers.one(sql!(sql, self.node(), id), decode).await
    }

    /// The build that most other nodes have of the same inputs.
    pub async fn captured_elsewhere(&self, id: &str, fingerprint: &str) -> Result<Option<String>> {
        let sql = "SELECT build_id AS id FROM baked_templates WHERE node <> $1 \
            AND baked_templates.id = $2 AND fingerprint = $3 \
            GROUP BY build_id ORDER BY COUNT(*) DESC, build_id LIMIT 1";
        self.readers.id(sql!(sql, self.node(), id, fingerprint)).await
    }

    pub async fn captured_templates(&self) -> Result<Vec<TemplateRecord>> {
        let sql = "SELECT * FROM baked_templates WHERE node = $1";
        self.readers.all(sql!(sql, self.node()), decode).await
    }

    pub async fn forget_template(&self, id: &str) -> Result<()> {
        let sql = "DELETE FROM baked_templates WHERE node = $1 AND id = $2";
        self.durable.run(sql!(sql, self.node(), id)).await.map(drop)
    }

    /// Their builds stay for as long as a sandbox or a snapshot uses them.
    pub async fn forget_captured_templates(&self, on_every_node: bool) -> Result<()> {
        let sql = "DELETE FROM baked_templates WHERE node = $1 OR $2";
        self.durable.run(sql!(sql, self.node(), on_every_node)).await.map(drop)
    }

    /// The build's files must be on disk, and synced, before this.
    pub async fn put_captured_template(&self, record: &TemplateRecord) -> Result<()> {
        let sql = "INSERT INTO baked_templates VALUES ($1, $2, $3, $4) \
            ON CONFLICT (node, id) DO UPDATE SET build_id = $3, fingerprint = $4";
        let sql = sql!(sql, self.node(), record.id, record.build_id, record.fingerprint);
        self.durable.run(sql).await.map(drop)
    }
}

fn decode(row: &Row) -> Result<TemplateRecord> {
    Ok(TemplateRecord {
        id: row.get("id")?,
        build_id: row.get("build_id")?,
        fingerprint: row.get("fingerprint")?,
    })
}
