//! `sandboxd url`.

use anyhow::Result;
use sandboxd_api::NewPreview;
use sandboxd_client::Client;

use crate::flags::seconds;
use crate::print;

#[derive(Debug, clap::Args)]
pub struct Url {
    /// An id, or the start of one
    sandbox: String,
    port: u16,
    /// How long the link works, if the sandbox's ports are private [default: 1h]
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    expires: Option<u32>,
    /// Describe it in JSON
    #[arg(long)]
    json: bool,
}

impl Url {
    pub async fn run(self, client: &Client) -> Result<()> {
        let new = NewPreview { port: self.port, ttl_seconds: self.expires };
        let link = client.preview(&client.resolve(&self.sandbox).await?, &new).await?;
        if self.json { print::json(&link) } else { print::line(&link.url) }
    }
}
