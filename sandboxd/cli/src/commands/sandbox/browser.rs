//! `sandboxd browser`.

use anyhow::Result;
use sandboxd_api::OpenBrowser;
use sandboxd_client::Client;

use crate::print;

#[derive(Debug, clap::Args)]
pub struct Browser {
    /// An id, or the start of one
    sandbox: String,
    /// Print a URL with which a client can only watch
    #[arg(long)]
    watch: bool,
    /// First end all earlier URLs, and their connections
    #[arg(long)]
    revoke: bool,
    /// Describe all its URLs in JSON
    #[arg(long, conflicts_with = "watch")]
    json: bool,
}

impl Browser {
    pub async fn run(self, client: &Client) -> Result<()> {
        let how = OpenBrowser { revoke: self.revoke.then_some(true), ..OpenBrowser::default() };
        let endpoint = client.open_browser(&client.resolve(&self.sandbox).await?, &how).await?;
        if self.json {
            return print::json(&endpoint);
        }
        print::line(if self.watch { &endpoint.watch_url } else { &endpoint.cdp_url })
    }
}
