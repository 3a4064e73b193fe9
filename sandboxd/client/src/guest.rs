//! Calls to a sandbox's ports, through the daemon's proxy.

use guest_protocol::{ENVD_PORT, SignedUrl, TOKEN_HEADER};
use reqwest::{Body, Method, RequestBuilder, Response, header};
use sandboxd_api::{
    Access, Identity, SANDBOX_ID_HEADER, SANDBOX_PORT_HEADER, TRAFFIC_TOKEN_HEADER,
};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::json;

use crate::client::Client;
use crate::error::{Error, Result};
use crate::http::{MAX_GUEST_BYTES, json, open};

#[derive(Clone)]
pub struct Guest {
    pub client: Client,
    pub id: String,
    /// The user that files and commands belong to. None means the template's.
    pub user: Option<String>,
    access: Access,
}

impl std::fmt::Debug for Guest {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("Guest").field("id", &self.id).finish_non_exhaustive()
    }
}

/// A file or a folder, as the guest describes it.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Entry {
    pub path: String,
    pub mode: u32,
    /// The protocol has 64-bit numbers as text.
    size: String,
    r#type: String,
}

impl Entry {
    pub fn is_folder(&self) -> bool {
        self.r#type == "FILE_TYPE_DIRECTORY"
    }

    pub fn size(&self) -> u64 {
        self.size.parse().unwrap_or(0)
    }
}

impl Guest {
    pub(crate) fn new(client: &Client, identity: Identity, access: Access) -> Self {
        Self { client: client.clone(), id: identity.sandbox_id, user: None, access }
    }

    pub fn as_user(&self, user: Option<&str>) -> Self {
        Self { user: user.map(Into::into), ..self.clone() }
    }

    pub fn request(&self, method: Method, port: u16, path: &[&str]) -> RequestBuilder {
        let Access { envd_access_token, traffic_access_token, .. } = &self.access;
        (self.client.http.request(method, self.client.url(path)))
            .header(SANDBOX_ID_HEADER, &self.id)
            .header(SANDBOX_PORT_HEADER, port)
            .header(TOKEN_HEADER, envd_access_token.as_deref().unwrap_or_default())
            .header(TRAFFIC_TOKEN_HEADER, traffic_access_token.as_deref().unwrap_or_default())
    }

    pub(crate) fn rpc(&self, service: &str, method: &str) -> RequestBuilder {
        let request = self.request(Method::POST, ENVD_PORT, &[service, method]);
        self.user.iter().fold(request, |request, user| request.basic_auth(user, Some("")))
    }

    pub async fn stat(&self, path: &str) -> Result<Entry> {
        self.entry("Stat", path).await
    }

    /// It fails with 409 if the folder exists.
    pub async fn make_folder(&self, path: &str) -> Result<Entry> {
        self.entry("MakeDir", path).await
    }

    async fn entry(&self, method: &str, path: &str) -> Result<Entry> {
        #[derive(Deserialize)]
        struct Answer {
            entry: Entry,
        }
        let request = self.rpc("filesystem.Filesystem", method).json(&json!({"path": path}));
        Ok(ask::<Answer>(request).await?.entry)
    }

    fn file(&self, method: Method, path: &str) -> RequestBuilder {
        let query = [("path", Some(path)), ("username", self.user.as_deref())];
        self.request(method, ENVD_PORT, &["files"]).query(&query)
    }

    pub async fn read(&self, path: &str) -> Result<Response> {
        open(self.file(Method::GET, path)).await
    }

    /// The file must be longer than `offset`.
    pub async fn read_from(&self, path: &str, offset: u64) -> Result<Response> {
        open(self.file(Method::GET, path).header(header::RANGE, format!("bytes={offset}-"))).await
    }

    /// A URL from which anybody can download the file, until that Unix time.
    pub fn download_url(&self, path: &str, expiry: i64) -> Result<String> {
        let token = self.access.envd_access_token.as_ref().ok_or_else(|| {
            Error::Invalid("this sandbox was created with secure: false, so it signs no URL".into())
        })?;
        let signed = SignedUrl {
            path: Some(path.into()),
            signature_expiration: Some(expiry),
            ..SignedUrl::default()
        };
        let mut url = self.client.url(&["files"]);
        (url.query_pairs_mut().append_pair("path", path))
            .append_pair("signature", &signed.sign(token, guest_protocol::Access::Read))
            .append_pair("signature_expiration", &expiry.to_string());
        Ok(url.into())
    }

    pub async fn write(&self, path: &str, content: impl Into<Body>) -> Result<()> {
        ask::<IgnoredAny>(self.file(Method::POST, path).body(content)).await.map(drop)
    }
}

pub async fn ask<T: DeserializeOwned>(request: RequestBuilder) -> Result<T> {
    json(open(request).await?, MAX_GUEST_BYTES).await
}
