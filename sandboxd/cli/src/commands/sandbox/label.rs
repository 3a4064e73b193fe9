//! `sandboxd label`.

use anyhow::Result;
use sandboxd_client::Client;

use crate::flags::label_change;

#[derive(Debug, clap::Args)]
pub struct Label {
    /// An id, or the start of one
    sandbox: String,
    /// KEY=VALUE sets a label, and KEY- removes one
    #[arg(required = true, value_name = "CHANGE", value_parser = label_change)]
    changes: Vec<(String, Option<String>)>,
}

impl Label {
    pub async fn run(self, client: &Client) -> Result<()> {
        let id = client.resolve(&self.sandbox).await?;
        Ok(client.change_metadata(&id, self.changes.into_iter().collect()).await?)
    }
}
