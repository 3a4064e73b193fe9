//! Calls to a sandbox's ports, through the daemon's proxy.

use anyhow::Result;
use futures_util::{Stream, TryStreamExt};
use guest_protocol::{ENVD_PORT, TOKEN_HEADER};
use reqwest::{Body, Method, RequestBuilder, Response};
use serde_json::{Value, json};
use tokio_util::codec::{Decoder, FramedRead};
use tokio_util::io::StreamReader;

use super::{Client, ask, open, text};

#[derive(Clone)]
pub struct Guest {
    pub client: Client,
    pub id: String,
    /// With none, the template's.
    pub user: Option<String>,
    access_token: String,
    traffic_token: String,
}

impl Guest {
    pub(super) fn of(client: &Client, view: &Value) -> Self {
        let field = |name| text(&view[name]).to_owned();
        Self {
            client: client.clone(),
            id: field("sandboxID"),
            user: None,
            access_token: field("envdAccessToken"),
            traffic_token: field("trafficAccessToken"),
        }
    }

    pub fn as_user(&self, user: Option<&str>) -> Self {
        Self { user: user.map(Into::into), ..self.clone() }
    }

    pub fn request(&self, method: Method, port: u16, path: &[&str]) -> RequestBuilder {
        (self.client.http.request(method, self.client.url(path)))
            .header("e2b-sandbox-id", &self.id)
            .header("e2b-sandbox-port", port)
            .header(TOKEN_HEADER, &self.access_token)
            .header("e2b-traffic-access-token", &self.traffic_token)
    }

    pub(super) fn rpc(&self, service: &str, method: &str) -> RequestBuilder {
        let request = self.request(Method::POST, ENVD_PORT, &[service, method]);
        self.user.iter().fold(request, |request, user| request.basic_auth(user, Some("")))
    }

    /// Calls `Stat` or `MakeDir`, and returns the entry.
    pub async fn entry(&self, method: &str, path: &str) -> Result<Value> {
        let request = self.rpc("filesystem.Filesystem", method).json(&json!({"path": path}));
        Ok(ask(request).await?["entry"].clone())
    }

    pub fn file(&self, method: Method, path: &str) -> RequestBuilder {
        let query = [("path", Some(path)), ("username", self.user.as_deref())];
        self.request(method, ENVD_PORT, &["files"]).query(&query)
    }

    pub async fn read(&self, path: &str) -> Result<Response> {
        open(self.file(Method::GET, path)).await
    }

    pub async fn write(&self, path: &str, content: impl Into<Body>) -> Result<()> {
        ask(self.file(Method::POST, path).body(content)).await.map(drop)
    }
}

/// A reply's body, as `decoder` cuts it.
pub fn messages<D: Decoder>(
    reply: Response,
    decoder: D,
) -> impl Stream<Item = Result<D::Item, D::Error>> + Unpin + use<D> {
    let chunks = reply.bytes_stream().map_err(std::io::Error::other);
    FramedRead::new(StreamReader::new(chunks), decoder)
}
