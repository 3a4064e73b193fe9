//! A daemon's address and a key for it.

use std::time::Duration;

use reqwest::{Method, RequestBuilder, Url};
use sandboxd_api::{API_KEY_HEADER, NEXT_TOKEN_HEADER, Paging};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};
use crate::http::{MAX_DAEMON_BYTES, json, open};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Client {
    /// It follows no redirect and uses no proxy.
    pub http: reqwest::Client,
    url: Url,
    key: String,
}

impl std::fmt::Debug for Client {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("Client").field("url", &self.url.as_str()).finish_non_exhaustive()
    }
}

impl Client {
    /// The process must have installed a crypto provider for rustls.
    pub fn new(url: &str, key: &str) -> Result<Self> {
        let parsed = Url::parse(url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let url = parsed.ok_or_else(|| {
            Error::Invalid(format!(
                "'{url}' is not the URL of a daemon, such as http://127.0.0.1:3000"
            ))
        })?;
        let key = key.trim();
        if !key.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Error::Invalid(
                "SANDBOXD_API_KEY has characters that no key has; `sandboxd env` prints a valid one"
                    .into(),
            ));
        }
        // A guest can answer through the proxy, and must not redirect us. Only HTTP/1.1 has
        // WebSocket upgrades.
        let http = reqwest::Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .http1_only()
            .connect_timeout(CONNECT_TIMEOUT)
            .build()
            .map_err(Error::io("setting up HTTPS"))?;
        Ok(Self { http, url, key: key.into() })
    }

    pub fn with_key(&self, key: &str) -> Self {
        Self { key: key.into(), ..self.clone() }
    }

    /// The daemon's URL and the key, for passing them to another process.
    pub fn credentials(&self) -> (&str, &str) {
        (self.url.as_str(), &self.key)
    }

    /// Identifies the pair of the key and that name, without revealing either.
    pub fn digest_with(&self, name: &str) -> blake3::Hash {
        blake3::hash(format!("{} {name}", self.key).as_bytes())
    }

    /// Each part of the path is escaped, so it may be a user's text.
    pub(crate) fn url(&self, path: &[&str]) -> Url {
        let mut url = self.url.clone();
        url.path_segments_mut().expect("it has a host").pop_if_empty().extend(path);
        url
    }

    pub(crate) fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        self.http.request(method, self.url(path)).header(API_KEY_HEADER, &self.key)
    }

    pub(crate) async fn get<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &impl Serialize,
    ) -> Result<T> {
        send(self.request(Method::GET, path).query(query)).await
    }

    /// All pages of a list.
    pub(crate) async fn list<T: DeserializeOwned>(
        &self,
        path: &[&str],
        filter: &impl Serialize,
    ) -> Result<Vec<T>> {
        let (mut all, mut paging) = (Vec::new(), Paging::default());
        loop {
            all.extend(self.page(path, filter, &mut paging).await?);
            if paging.next_token.is_none() {
                return Ok(all);
            }
        }
    }

    pub(crate) async fn page<T: DeserializeOwned>(
        &self,
        path: &[&str],
        filter: &impl Serialize,
        paging: &mut Paging,
    ) -> Result<Vec<T>> {
        let reply = open(self.request(Method::GET, path).query(filter).query(paging)).await?;
        let next = reply.headers().get(NEXT_TOKEN_HEADER);
        paging.next_token = next.map(|it| String::from_utf8_lossy(it.as_bytes()).into());
        json(reply, MAX_DAEMON_BYTES).await
    }

    pub(crate) async fn post<T: DeserializeOwned>(
        &self,
        path: &[&str],
        body: &impl Serialize,
    ) -> Result<T> {
        send(self.request(Method::POST, path).json(body)).await
    }

    pub(crate) async fn delete(&self, path: &[&str]) -> Result<()> {
        send(self.request(Method::DELETE, path)).await
    }
}

pub async fn send<T: DeserializeOwned>(request: RequestBuilder) -> Result<T> {
    json(open(request).await?, MAX_DAEMON_BYTES).await
}
