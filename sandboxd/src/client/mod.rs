//! How commands call a running daemon, and the sandboxes behind it.

mod guest;
mod process;
mod sandboxes;

use std::io;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::TryStreamExt;
use reqwest::{Method, RequestBuilder, Response, StatusCode, Url};
use serde_json::Value;

pub use self::guest::{Guest, messages};
pub use self::process::{Event, Input, Process, Size, Spawn};
use crate::config::{Config, Options};
use crate::data_dir::DataDir;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// From a guest. Parsed, JSON can take many times its size.
const MAX_MESSAGE_BYTES: usize = 1 << 20;
const MAX_DAEMONS_BYTES: usize = 256 << 20;
const FIX: &str =
    "run `eval \"$(sudo sandboxd env)\"` on its host, or set SANDBOXD_URL and SANDBOXD_API_KEY";

#[derive(Clone)]
pub struct Client {
    pub http: reqwest::Client,
    url: Url,
    key: String,
}

/// The daemon's or a guest's answer to a call that failed.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub status: StatusCode,
    message: String,
}

impl Refusal {
    pub fn is(error: &anyhow::Error, status: StatusCode) -> bool {
        error.downcast_ref::<Self>().is_some_and(|refusal| refusal.status == status)
    }

    fn new(status: StatusCode, message: &str) -> Self {
        let message = match message.split_once(" was not found") {
            Some((what, why)) if what.contains("sandbox ") => {
                match why.strip_prefix(": it is paused") {
                    Some(how) => {
                        let how = how.trim_end_matches(", and connect resumes it");
                        format!("{what} is paused{how}; run `sandboxd resume`")
                    }
                    None if why.contains("its timeout passed") => {
                        format!("{message}; give the next one a longer timeout")
                    }
                    None => format!("{message}; `sandboxd ls -a` lists those that exist"),
                }
            }
            _ => message.into(),
        };
        Self { status, message }
    }
}

impl Client {
    /// Of the daemon that `SANDBOXD_URL` and `SANDBOXD_API_KEY` name, or else of the data folder's,
    /// whose key is never sent to another.
    pub fn find(options: &Options) -> Result<Self> {
        let given = |name| variable(name).filter(|_| !options.names_a_daemon());
        match (given("SANDBOXD_URL"), given("SANDBOXD_API_KEY")) {
            (Some(url), Some(key)) => Self::new(&url, &key),
            (None, Some(key)) => Self::new(&format!("http://{}", Config::default().listen), &key),
            (Some(_), None) => bail!("SANDBOXD_URL is set, but SANDBOXD_API_KEY is not; {FIX}"),
            (None, None) => {
                let folder = options.load()?.data_dir;
                let data =
                    DataDir::existing(&folder).map_err(|why| match why.is::<io::Error>() {
                        true => anyhow!("{why:#}; {FIX}"),
                        false => anyhow!("{why:#}; or {FIX}"),
                    })?;
                Self::new(&data.endpoint()?.url, &data.first_key()?)
            }
        }
    }

    /// The same daemon, for callers who bring their own keys.
    pub fn find_keyless(options: &Options) -> Result<Self> {
        match variable("SANDBOXD_URL").filter(|_| !options.names_a_daemon()) {
            Some(url) => Self::new(&url, ""),
            None => Ok(Self::find(options)?.with_key("")),
        }
    }

    fn new(url: &str, key: &str) -> Result<Self> {
        let parsed = Url::parse(url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let url = parsed.with_context(|| {
            format!("'{url}' is not the URL of a daemon, such as http://127.0.0.1:3000")
        })?;
        let key = key.trim();
        let is_plain = key.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(is_plain, "SANDBOXD_API_KEY has characters that no key has; {FIX}");
        // A guest can answer through the proxy, and must not lead us elsewhere. Only HTTP/1.1 has
        // upgrades.
        let http = reqwest::Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .http1_only()
            .connect_timeout(CONNECT_TIMEOUT);
        Ok(Self { http: http.build()?, url, key: key.into() })
    }

    pub fn with_key(&self, key: &str) -> Self {
        Self { key: key.into(), ..self.clone() }
    }

    /// Stands for our key and that name, and gives neither away.
    pub fn digest_with(&self, name: &str) -> blake3::Hash {
        blake3::hash(format!("{} {name}", self.key).as_bytes())
    }

    fn url(&self, path: &[&str]) -> Url {
        let mut url = self.url.clone();
        url.path_segments_mut().expect("it has a host").pop_if_empty().extend(path);
        url
    }

    pub fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        self.http.request(method, self.url(path)).header("x-api-key", &self.key)
    }

    pub async fn get(&self, path: &[&str]) -> Result<Value> {
        send(self.request(Method::GET, path)).await
    }

    /// All pages of a list.
    pub async fn list(&self, path: &[&str], filter: &[(&str, &str)]) -> Result<Vec<Value>> {
        let (mut all, mut token) = (Vec::new(), String::new());
        loop {
            let request = self.request(Method::GET, path).query(filter);
            let reply = open(request.query(&[("nextToken", &token)])).await?;
            let next = reply.headers().get("x-next-token").cloned();
            all.extend_from_slice(items(&json(reply, MAX_DAEMONS_BYTES).await?));
            match next {
                Some(next) => token = next.to_str()?.to_owned(),
                None => return Ok(all),
            }
        }
    }

    pub async fn post(&self, path: &[&str], body: Value) -> Result<Value> {
        send(self.request(Method::POST, path).json(&body)).await
    }

    pub async fn delete(&self, path: &[&str]) -> Result<()> {
        send(self.request(Method::DELETE, path)).await.map(drop)
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

/// An empty reply is null.
pub async fn send(request: RequestBuilder) -> Result<Value> {
    json(open(request).await?, MAX_DAEMONS_BYTES).await
}

/// The same for a guest.
async fn ask(request: RequestBuilder) -> Result<Value> {
    json(open(request).await?, MAX_MESSAGE_BYTES).await
}

/// A reply that is no refusal, with its body unread.
pub async fn open(request: RequestBuilder) -> Result<Response> {
    let reply = request.send().await.map_err(|error| match error.url() {
        Some(url) if error.is_connect() => {
            let origin = url.origin().ascii_serialization();
            let why = anyhow!(error).root_cause().to_string();
            match why.contains("certificate") {
                true => anyhow!(
                    "no daemon is trusted at {origin} ({why}); use the SANDBOXD_URL and \
                     SSL_CERT_FILE that `sandboxd env --https` prints"
                ),
                false => anyhow!(
                    "no daemon answers at {origin} ({why}); start it with `sandboxd serve` and \
                     wait until it is ready, or correct SANDBOXD_URL"
                ),
            }
        }
        _ => anyhow!(error.without_url()).context("calling the daemon"),
    })?;
    let (status, origin) = (reply.status(), reply.url().origin().ascii_serialization());
    if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
        return Ok(reply);
    }
    match json(reply, MAX_MESSAGE_BYTES).await.unwrap_or_default()["message"].as_str() {
        Some(message) => bail!(Refusal::new(status, message)),
        None => bail!("{origin} answered {status}, and not as sandboxd does; check SANDBOXD_URL"),
    }
}

async fn json(reply: Response, limit: usize) -> Result<Value> {
    let body = bytes(reply, limit).await?.context("the answer is too large")?;
    serde_json::from_slice(if body.is_empty() { b"null" } else { &body })
        .context("the answer is not sandboxd's; check SANDBOXD_URL")
}

/// None if there are more than `limit`.
pub async fn bytes(reply: Response, limit: usize) -> Result<Option<Vec<u8>>> {
    let (mut chunks, mut body) = (reply.bytes_stream(), Vec::new());
    while let Some(chunk) = chunks.try_next().await.context("the answer broke off")? {
        body.extend_from_slice(&chunk);
        if body.len() > limit {
            return Ok(None);
        }
    }
    Ok(Some(body))
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
