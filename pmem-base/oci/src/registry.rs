//! Reads from one repository of a registry, by the OCI distribution protocol.
//!
//! A user chooses the registry, and the registry chooses where its tokens and blobs are. So every
//! address must pass the operator's filter, a [`AddressCheck`], unless the operator has configured
//! a mirror for the registry.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, TryStreamExt};
use oci_spec::distribution::Reference;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::redirect::Policy;
use reqwest::{Client, RequestBuilder, Response, StatusCode, Url, header};
use serde::Deserialize;
use tokio::sync::Mutex;

use crate::Chunks;
use crate::chunks::read_small;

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

#[derive(Clone)]
pub struct Credentials {
    pub username: String,
    pub password: String,
}

impl std::fmt::Debug for Credentials {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.debug_struct("Credentials").field("username", &self.username).finish_non_exhaustive()
    }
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
        let reference: Reference = image.parse().context("that is not the name of an image")?;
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
        })
    }

    /// `kind` is `manifests` or `blobs`.
    pub(crate) async fn get(&self, kind: &str, name: &str) -> Result<Chunks> {
        let (url, mut auth) = (self.url.join(&format!("{kind}/{name}"))?, self.auth.lock().await);
        let mut reply =
            self.send(&url, &auth, |request| request.header(header::ACCEPT, ACCEPTED)).await?;
        // A token may also expire between two layers.
        if reply.status() == StatusCode::UNAUTHORIZED {
            *auth = self.authenticate(&reply).await?;
            reply =
                self.send(&url, &auth, |request| request.header(header::ACCEPT, ACCEPTED)).await?;
        }
        self.accept(reply)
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
        let reply = self.send(&realm, &Auth::Basic, |request| request.query(&query)).await?;
        let grant: Grant = serde_json::from_slice(&read_small(self.accept(reply)?).await?)
            .context("reading the registry's token")?;
        grant.token.or(grant.access_token).map(Auth::Bearer).context("the registry gave no token")
    }

    async fn send(
        &self,
        url: &Url,
        auth: &Auth,
        complete: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response> {
        let host = url.host_str().unwrap_or_default();
        if let (Some(filter), Ok(address)) = (&self.filter, host.trim_matches(['[', ']']).parse()) {
            ensure!(filter(address).await, closed(host));
        }
        let request = complete(self.client.get(url.clone()));
        let request = match (auth, &self.credentials) {
            (Auth::Bearer(token), _) => request.bearer_auth(token),
            (Auth::Basic, Some(given)) => {
                request.basic_auth(&given.username, Some(&given.password))
            }
            _ => request,
        };
        request
            .send()
            .await
            .map_err(reqwest::Error::without_url)
            .with_context(|| format!("the registry at {host} can't be reached"))
    }

    fn accept(&self, reply: Response) -> Result<Chunks> {
        match (reply.status(), &self.credentials) {
            (StatusCode::OK, _) => Ok(reply
                .bytes_stream()
                .map_err(|error| anyhow!(error.without_url()).context("the download broke off"))
                .boxed()),
            (StatusCode::NOT_FOUND, _) => bail!("it was not found in the registry"),
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, Some(_)) => {
                bail!("the registry refuses the user name and password")
            }
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, None) => {
                bail!("it was not found in the registry, or needs a user name and password")
            }
            (status, _) => bail!("the registry answered {status}"),
        }
    }
}

fn closed(host: &str) -> String {
    format!(
        "{host} is closed to builds; the operator can open it with builds.mirrors or egress.allow"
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
