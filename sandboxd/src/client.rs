//! How commands call a running daemon.

use anyhow::{Context, Result, bail};
use reqwest::{Method, RequestBuilder, Url};
use serde_json::Value;

use crate::config::Options;
use crate::data_dir::DataDir;

pub struct Client {
    pub http: reqwest::Client,
    url: Url,
    key: String,
}

impl Client {
    /// Of the daemon that `SANDBOXD_URL` and `SANDBOXD_API_KEY` name, or else of the data folder's.
    pub fn find(options: &Options) -> Result<Self> {
        let (url, key) = match (std::env::var("SANDBOXD_URL"), std::env::var("SANDBOXD_API_KEY")) {
            (Ok(url), Ok(key)) if !options.names_a_daemon() => (url, key),
            _ => {
                let data = DataDir::existing(&options.load()?.data_dir)?;
                (data.endpoint()?.url, data.first_key()?)
            }
        };
        let url = Url::parse(&url)
            .ok()
            .filter(Url::has_host)
            .with_context(|| format!("'{url}' is not the URL of a daemon"))?;
        Ok(Self { http: reqwest::Client::builder().no_proxy().build()?, url, key })
    }

    pub fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = self.url.clone();
        url.path_segments_mut().expect("it has a host").pop_if_empty().extend(path);
        self.http.request(method, url).header("x-api-key", &self.key)
    }
}

/// An empty reply is null.
pub async fn send(request: RequestBuilder) -> Result<Value> {
    let reply = request.send().await.context("calling the daemon")?;
    let (status, body) = (reply.status(), reply.json::<Value>().await.unwrap_or_default());
    if !status.is_success() {
        bail!("{}", body["message"].as_str().unwrap_or(status.as_str()));
    }
    Ok(body)
}
