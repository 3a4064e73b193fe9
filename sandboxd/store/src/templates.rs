//! *Baked* templates, which the daemon builds by itself: the stock ones, and any one in another
//! size.

use anyhow::Result;

use crate::Store;

#[derive(Clone, Debug, sqlx::FromRow)]
pub struct TemplateRecord {
    pub id: String,
    pub build_id: String,
    pub fingerprint: String,
}

impl Store {
    pub async fn template(&self, id: &str) -> Result<Option<TemplateRecord>> {
        let query = sqlx::query_as("SELECT id, build_id, fingerprint FROM templates WHERE id = $1")
            .bind(id);
        Ok(query.fetch_optional(&self.readers).await?)
    }

    pub async fn baked_templates(&self) -> Result<Vec<TemplateRecord>> {
        let query =
            sqlx::query_as("SELECT id, build_id, fingerprint FROM templates WHERE team_id IS NULL");
        Ok(query.fetch_all(&self.readers).await?)
    }

    pub async fn forget_template(&self, id: &str) -> Result<()> {
        sqlx::query("DELETE FROM templates WHERE id = $1").bind(id).execute(&self.durable).await?;
        Ok(())
    }

    /// Their builds stay for as long as a sandbox or a snapshot uses them.
    pub async fn forget_baked_templates(&self) -> Result<()> {
        sqlx::query("DELETE FROM templates WHERE team_id IS NULL").execute(&self.durable).await?;
        Ok(())
    }

    /// The build's files must be on disk, and synced, before this.
    pub async fn put_baked_template(&self, record: &TemplateRecord) -> Result<()> {
        sqlx::query(
            "INSERT INTO templates (id, build_id, fingerprint) VALUES ($1, $2, $3) \
             ON CONFLICT (id) DO UPDATE SET build_id = $2, fingerprint = $3",
        )
        .bind(&record.id)
        .bind(&record.build_id)
        .bind(&record.fingerprint)
        .execute(&self.durable)
        .await?;
        Ok(())
    }
}
