//! Creates and finds sandboxes.

use anyhow::{Result, bail};
use reqwest::{Method, StatusCode};
use serde_json::{Value, json};

use super::{Client, Guest, Refusal, send, text};

const ID_LENGTH: usize = 24;

impl Client {
    /// It waits for a template that is built at its first use.
    pub async fn create(&self, body: Value, idempotency_key: Option<&str>) -> Result<Guest> {
        let create = || {
            let request = self.request(Method::POST, &["v2", "sandboxes"]).json(&body);
            send(
                idempotency_key
                    .into_iter()
                    .fold(request, |it, key| it.header("idempotency-key", key)),
            )
        };
        let view = match create().await {
            Err(error) if Refusal::is(&error, StatusCode::SERVICE_UNAVAILABLE) => {
                let path = ["sandboxd", "v1", "templates", text(&body["templateID"]), "prepare"];
                // The second create names whatever is wrong.
                let _ = self.post(&path, json!({})).await;
                create().await?
            }
            created => created?,
        };
        Ok(Guest::of(self, &view))
    }

    /// Resumes it if it is paused. It then lasts at least that long.
    pub async fn connect(&self, id: &str, seconds: u32) -> Result<Guest> {
        let body = json!({"timeout": seconds});
        Ok(Guest::of(self, &self.post(&["v2", "sandboxes", id, "connect"], body).await?))
    }

    /// Leaves it as it is.
    pub async fn guest(&self, id_or_prefix: &str) -> Result<Guest> {
        let id = self.resolve(id_or_prefix).await?;
        Ok(Guest::of(self, &self.get(&["sandboxes", &id]).await?))
    }

    /// Newest first.
    pub async fn sandboxes(&self, filter: &[(&str, &str)]) -> Result<Vec<Value>> {
        self.list(&["v2", "sandboxes"], filter).await
    }

    /// What starts no id is returned as it is, for the daemon to say what has become of it.
    pub async fn resolve(&self, prefix: &str) -> Result<String> {
        let prefix = prefix.trim().to_ascii_lowercase();
        if prefix.is_empty() || !prefix.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            bail!("'{prefix}' is not the id of a sandbox; `sandboxd ls -a` lists them");
        }
        if prefix.len() >= ID_LENGTH {
            return Ok(prefix);
        }
        let all = self.sandboxes(&[]).await?;
        let ids = all.iter().map(|it| text(&it["sandboxID"])).filter(|id| id.starts_with(&prefix));
        match ids.collect::<Vec<_>>()[..] {
            [] => Ok(prefix),
            [id] => Ok(id.to_owned()),
            ref several => bail!("{} ids start with '{prefix}'; give more of it", several.len()),
        }
    }

    pub async fn overview(&self) -> Result<Value> {
        self.get(&["sandboxd", "v1", "overview"]).await
    }
}
