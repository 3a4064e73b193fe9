//! Reads from one repository of a registry, by the OCI distribution protocol.
//!
//! A user chooses the registry, and the registry chooses where its tokens and blobs are. So every
//! address must pass the operator's filter, a [`AddressCheck`], unless the operator has configured
//! a mirror for the registry.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, TryStreamExt, stream};
use oci_spec::distribution::Reference;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::redirect::Policy;
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, Url, header};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use crate::chunks::read_small;
use crate::retry::{Backoff, is_transient, retry_after};
use crate::{Chunks, Digest};

const ACCEPTED: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json, */*";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
const READ_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_REDIRECTS: usize = 10;

/// An address filter, which says whether we may connect to an address on a user's behalf.
pub type AddressCheck = Arc<dyn Fn(IpAddr) -> BoxFuture<'static, bool> + Send + Sync>;

/// The mirror URL for each registry. A path in the URL is prepended to repository names.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "BTreeMap<String, String>")]
pub struct Mirrors(BTreeMap<String, Url>);

impl TryFrom<BTreeMap<String, String>> for Mirrors {
    type Error = String;

    fn try_from(given: BTreeMap<String, String>) -> Result<Self, String> {
        let parse = |(registry, text): (String, String)| {
            let url = Url::parse(&text).ok().filter(|url| {
                ["http", "https"].contains(&url.scheme()) && url.username().is_empty()
            });
            let url = url.ok_or(format!(
                "the mirror of {registry} must be an http or https URL with no user, not '{text}'"
            ))?;
            Ok((registry.to_ascii_lowercase(), url))
        };
        given.into_iter().map(parse).collect::<Result<_, _>>().map(Self)
    }
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Credentials {
    pub username: String,
    pub password: String,
}

impl std::fmt::Debug for Credentials {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.debug_struct("Credentials").field("username", &self.username).finish_non_exhaustive()
    }
}

/// The registry has no such image, or won't show it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NotFound(&'static str);

/// The registry's name in an image's name, such as `docker.io`.
pub fn registry_of(image: &str) -> Result<String> {
    Ok(parse_name(image)?.registry().to_ascii_lowercase())
}

/// An image's name with nothing left to defaults. A digest takes the place of the tag.
pub fn full_name(image: &str) -> Result<String> {
    let name = parse_name(image)?;
    let repository = format!("{}/{}", name.registry(), name.repository());
    Ok(match name.digest() {
        Some(digest) => format!("{repository}@{digest}"),
        None => format!("{repository}:{}", name.tag().unwrap_or("latest")),
    })
}

fn parse_name(image: &str) -> Result<Reference> {
    image.parse().context("that is not the name of an image")
}

pub struct Repository {
    client: Client,
    /// `None` for a mirror, which the operator trusts.
    filter: Option<AddressCheck>,
    url: Url,
    name: String,
    /// The tag or the digest that was asked for.
    pub(crate) version: String,
    credentials: Option<Credentials>,
    auth: Mutex<Auth>,
    has_answered: AtomicBool,
}

impl std::fmt::Debug for Repository {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.url.as_str().fmt(out)
    }
}

enum Auth {
    None,
    Basic,
    Bearer(String),
}

impl Repository {
    pub fn new(
        image: &str,
        credentials: Option<Credentials>,
        mirrors: &Mirrors,
        filter: AddressCheck,
    ) -> Result<Self> {
        let reference = parse_name(image)?;
        let client = Client::builder()
            .user_agent("sandboxd")
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(READ_TIMEOUT);
        let (mut url, client, filter) =
            match mirrors.0.get(&reference.registry().to_ascii_lowercase()) {
                Some(mirror) => (mirror.clone(), client, None),
                None => {
                    // A proxy, or a redirect to a bare IP address, would bypass our filtering
                    // resolver.
                    let redirects = Policy::custom(|attempt| match attempt.url().domain() {
                        Some(_) if attempt.previous().len() < MAX_REDIRECTS => attempt.follow(),
                        _ => attempt.error("it redirects too often, or to a bare address"),
                    });
                    let client = client
                        .https_only(true)
                        .no_proxy()
                        .redirect(redirects)
                        .dns_resolver(Arc::new(FilteringResolver(filter.clone())));
                    (
                        Url::parse(&format!("https://{}", reference.resolve_registry()))?,
                        client,
                        Some(filter),
                    )
                }
            };
        let name = format!("{}/{}", url.path().trim_end_matches('/'), reference.repository())[1..]
            .to_owned();
        url.set_path(&format!("/v2/{name}/"));
        let version = reference.digest().or(reference.tag()).unwrap_or("latest").to_owned();
        Ok(Self {
            client: client.build()?,
            filter,
            url,
            name,
            version,
            credentials,
            auth: Auth::None.into(),
            has_answered: false.into(),
        })
    }

    /// Asks which manifest the name means now, if the registry will say. Unlike a request for the
    /// manifest, this doesn't count against Docker Hub's limit.
    pub async fn current_digest(&self) -> Result<Option<Digest>> {
        let reply = self.ask(Method::HEAD, &format!("manifests/{}", self.version), 0).await?;
        if matches!(reply.status().as_u16(), 400 | 405 | 501) {
            return Ok(None);
        }
        let reply = self.accept(reply)?;
        let named = reply.headers().get("docker-content-digest").and_then(|it| it.to_str().ok());
        let pinned = Some(&*self.version).filter(|it| it.contains(':'));
        Ok(pinned.or(named).and_then(|it| it.to_owned().try_into().ok()))
    }

    /// `kind` is `manifests` or `blobs`. A download that breaks off goes on from where it was.
    pub(crate) async fn get(self: &Arc<Self>, kind: &str, name: &str) -> Result<Chunks> {
        let path = format!("{kind}/{name}");
        let reply = self.accept(self.ask(Method::GET, &path, 0).await?)?;
        let download = Download { repository: self.clone(), path, reply, position: 0, received: 0 };
        let step = async |mut it: Download| Ok(it.next().await?.map(|chunk| (chunk, it)));
        Ok(stream::try_unfold(download, step).boxed())
    }

    async fn ask(&self, method: Method, path: &str, from: u64) -> Result<Response> {
        let (url, mut auth) = (self.url.join(path)?, self.auth.lock().await);
        let complete = |request: RequestBuilder| match from {
            0 => request.header(header::ACCEPT, ACCEPTED),
            _ => request
                .header(header::ACCEPT, ACCEPTED)
                .header(header::RANGE, format!("bytes={from}-")),
        };
        let reply = self.send(&method, &url, &auth, complete).await?;
        // A token may also expire between two layers.
        if reply.status() != StatusCode::UNAUTHORIZED {
            return Ok(reply);
        }
        *auth = self.authenticate(&reply).await?;
        self.send(&method, &url, &auth, complete).await
    }

    async fn authenticate(&self, refusal: &Response) -> Result<Auth> {
        #[derive(Deserialize)]
        struct Grant {
            token: Option<String>,
            access_token: Option<String>,
        }
        let header =
            refusal.headers().get(header::WWW_AUTHENTICATE).and_then(|value| value.to_str().ok());
        let challenges =
            http_auth::parse_challenges(header.unwrap_or_default()).unwrap_or_default();
        let Some(bearer) =
            challenges.iter().find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"))
        else {
            return Ok(Auth::Basic);
        };
        let field = |name: &str| {
            Some(
                bearer
                    .params
                    .iter()
                    .find(|field| field.0.eq_ignore_ascii_case(name))?
                    .1
                    .to_unescaped(),
            )
        };
        let realm = field("realm")
            .and_then(|realm| Url::parse(&realm).ok())
            .context("the registry names no URL for its tokens")?;
        let query = [
            ("service", field("service")),
            ("scope", Some(format!("repository:{}:pull", self.name))),
        ];
        let reply =
            self.send(&Method::GET, &realm, &Auth::Basic, |request| request.query(&query)).await?;
        let body = self.accept(reply)?.bytes_stream().map_err(broke_off).boxed();
        let grant: Grant = serde_json::from_slice(&read_small(body).await?)
            .context("reading the registry's token")?;
        grant.token.or(grant.access_token).map(Auth::Bearer).context("the registry gave no token")
    }

    async fn send(
        &self,
        method: &Method,
        url: &Url,
        auth: &Auth,
        complete: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response> {
        let host = url.host_str().unwrap_or_default();
        if let (Some(filter), Ok(address)) = (&self.filter, host.trim_matches(['[', ']']).parse()) {
            ensure!(filter(address).await, closed(host));
        }
        let mut backoff = Backoff::default();
        loop {
            let request = complete(self.client.request(method.clone(), url.clone()));
            let request = match (auth, &self.credentials) {
                (Auth::Bearer(token), _) => request.bearer_auth(token),
                (Auth::Basic, Some(given)) => {
                    request.basic_auth(&given.username, Some(&given.password))
                }
                _ => request,
            };
            let sent = request.send().await;
            let goes_on = match &sent {
                Ok(reply) => is_transient(reply.status()) && backoff.wait(retry_after(reply)).await,
                // A registry that has never answered is more likely misnamed than restarting.
                Err(error) if error.is_connect() && !self.has_answered.load(Relaxed) => false,
                Err(error) => {
                    !error.is_redirect() && !error.is_builder() && backoff.wait(None).await
                }
            };
            self.has_answered.fetch_or(sent.is_ok(), Relaxed);
            if !goes_on {
                let unreachable = || format!("the registry at {host} can't be reached");
                return sent.map_err(reqwest::Error::without_url).with_context(unreachable);
            }
        }
    }

    fn accept(&self, reply: Response) -> Result<Response> {
        match (reply.status(), &self.credentials) {
            (StatusCode::OK | StatusCode::PARTIAL_CONTENT, _) => Ok(reply),
            (StatusCode::NOT_FOUND, _) => bail!(NotFound("it was not found in the registry")),
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, Some(_)) => {
                bail!(NotFound("the registry refuses the user name and password"))
            }
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, None) => {
                bail!(NotFound(
                    "it was not found in the registry, or needs a user name and password"
                ))
            }
            (status, _) => match retry_after(&reply) {
                Some(wait) => {
                    bail!("the registry answered {status}, and asks to wait {} s", wait.as_secs())
                }
                None => bail!("the registry answered {status}"),
            },
        }
    }
}

struct Download {
    repository: Arc<Repository>,
    path: String,
    reply: Response,
    /// How far `reply` has come. A registry that ignores `Range` starts again from 0.
    position: u64,
    received: u64,
}

impl Download {
    async fn next(&mut self) -> Result<Option<Bytes>> {
        let mut backoff = Backoff::default();
        loop {
            match self.reply.chunk().await {
                Ok(None) => return Ok(None),
                Ok(Some(chunk)) => {
                    let known = (self.received - self.position).min(chunk.len() as u64);
                    self.position += chunk.len() as u64;
                    if self.position > self.received {
                        self.received = self.position;
                        return Ok(Some(chunk.slice(usize::try_from(known)?..)));
                    }
                }
                Err(error) if !backoff.wait(None).await => return Err(broke_off(error)),
                Err(_) => {
                    let reply = self.repository.ask(Method::GET, &self.path, self.received).await?;
                    self.reply = self.repository.accept(reply)?;
                    let is_partial = self.reply.status() == StatusCode::PARTIAL_CONTENT;
                    self.position = if is_partial { self.received } else { 0 };
                }
            }
        }
    }
}

fn broke_off(error: reqwest::Error) -> anyhow::Error {
    anyhow!(error.without_url()).context("the download broke off")
}

fn closed(host: &str) -> String {
    format!(
        "{host} is closed to pulls; the operator can open it with builds.mirrors or egress.allow"
    )
}

struct FilteringResolver(AddressCheck);

impl Resolve for FilteringResolver {
    fn resolve(&self, name: Name) -> Resolving {
        let filter = self.0.clone();
        Box::pin(async move {
            let mut open: Vec<SocketAddr> = Vec::new();
            for address in tokio::net::lookup_host((name.as_str(), 0)).await? {
                open.extend(filter(address.ip()).await.then_some(address));
            }
            if open.is_empty() {
                return Err(closed(name.as_str()).into());
            }
            Ok(Box::new(open.into_iter()) as Addrs)
        })
    }
}
