//! Sends events to teams' webhooks, in E2B's format and with its signature.
//!
//! What is due lies in the database, so any node may send it, and a restart loses none. An event
//! arrives at least once.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use data_encoding::BASE64_NOPAD;
use futures_util::future::join_all;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{Client, Proxy, header, redirect};
use sandboxd_common::Tasks;
use sandboxd_net::egress::{self, AddressFilter, Resolver};
use sandboxd_store::{Attempt, Delivery, Event, WebhookRecord, now};
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use url::{Host, Url};

use crate::{Recorder, kind};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const SEND_TIMEOUT: Duration = Duration::from_secs(10);
/// After this long, another node sends what a node that has died had taken.
const CLAIM_TIME: Duration = Duration::from_secs(30);
/// How many events are on their way to one webhook at once.
const AT_ONCE: u32 = 8;
/// How many webhooks a node serves at once.
const MAX_SENDERS: usize = 128;
/// Each wait is three times the last. By default they add up to nine hours.
const MAX_ATTEMPTS: usize = 9;
const MAX_URL_BYTES: usize = 2048;
const CLOSED: &str = "its address is one that sandboxes may not reach (egress.allow)";

#[derive(Debug)]
pub struct Webhooks {
    recorder: Arc<Recorder>,
    hosts: Hosts,
    settings: egress::Settings,
    /// These are made when they are first needed. The second goes through the operator's proxy.
    clients: [tokio::sync::OnceCell<Client>; 2],
    busy: parking_lot::Mutex<HashSet<String>>,
    senders: Semaphore,
}

pub fn check_url(text: &str) -> Result<Url, String> {
    let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    url.filter(|_| text.len() <= MAX_URL_BYTES).ok_or_else(|| {
        format!("url must start with https:// or http://, and have at most {MAX_URL_BYTES} bytes")
    })
}

impl Webhooks {
    pub fn new(recorder: Arc<Recorder>, settings: egress::Settings) -> std::io::Result<Arc<Self>> {
        let hosts = Hosts((Resolver::new(&settings), AddressFilter::new(&settings)?).into());
        let (clients, busy) = Default::default();
        Ok(Arc::new(Self {
            recorder,
            hosts,
            settings,
            clients,
            busy,
            senders: Semaphore::new(MAX_SENDERS),
        }))
    }

    /// It never returns.
    pub async fn keep_sending(self: Arc<Self>, tasks: Tasks) {
        loop {
            let _ = timeout(POLL_INTERVAL, self.recorder.written.notified()).await;
            // While the database is down, others say so.
            for webhook in self.recorder.store.due_webhooks().await.unwrap_or_default() {
                if self.busy.lock().insert(webhook.id.clone()) {
                    let this = self.clone();
                    tasks.spawn_until_stopped(async move {
                        let sent = this.send_some(&webhook).await;
                        this.busy.lock().remove(&webhook.id);
                        // It is read again for the next, since it may have been changed.
                        if let Ok(1..) = sent {
                            this.recorder.written.notify_one();
                        }
                    });
                }
            }
        }
    }

    async fn send_some(&self, webhook: &WebhookRecord) -> Result<usize> {
        let (store, _turn) = (&self.recorder.store, self.senders.acquire().await?);
        let due = store.claim_deliveries(webhook, AT_ONCE, now() + CLAIM_TIME).await?;
        let attempt = async |mut delivery: Delivery| {
            let (id, at, began) = (uuid::Uuid::new_v4().to_string(), now(), Instant::now());
            let sent = timeout(SEND_TIMEOUT, self.send(webhook, &delivery.event, &id)).await;
            let (status, error) = match sent {
                Ok(Ok(status @ 200..300)) => (Some(status), None),
                Ok(Ok(status)) => (Some(status), Some(format!("it has answered {status}"))),
                Ok(Err(error)) => (None, Some(format!("{error:#}"))),
                Err(_) => (None, Some(format!("it gave no answer in {SEND_TIMEOUT:?}"))),
            };
            let wait = delivery.attempts.iter().fold(self.first_wait(), |wait, _| wait * 3);
            let is_last = error.is_none() || delivery.attempts.len() + 1 == MAX_ATTEMPTS;
            delivery.due_at = (!is_last).then(|| now() + wait);
            let millis = began.elapsed().as_millis().try_into().unwrap_or_default();
            delivery.attempts.push(Attempt { id, at, millis, status, error });
            store.save_delivery(&webhook.id, &delivery).await
        };
        Ok(join_all(due.into_iter().map(attempt)).await.len())
    }

    fn first_wait(&self) -> Duration {
        Duration::from_secs(self.recorder.settings.retry_seconds.get().into())
    }

    async fn send(&self, webhook: &WebhookRecord, event: &Event, id: &str) -> Result<u16> {
        let (url, body) = (Url::parse(&webhook.target.url)?, self.payload(event));
        let signature =
            Sha256::new().chain_update(&webhook.target.secret).chain_update(&body).finalize();
        let request = self.client_for(&url).await?.post(url);
        let request = request
            .header(header::CONTENT_TYPE, "application/json")
            .header("e2b-webhook-id", &webhook.id)
            .header("e2b-delivery-id", id)
            .header("e2b-signature-version", "v1")
            .header("e2b-signature", BASE64_NOPAD.encode(&signature));
        let reply = request.body(body).send().await.map_err(reqwest::Error::without_url)?;
        Ok(reply.status().as_u16())
    }

    /// Fails unless a sandbox could reach the URL.
    async fn client_for(&self, url: &Url) -> Result<&Client> {
        let addresses = match (url.host(), &self.settings.proxy) {
            (Some(Host::Ipv4(address)), _) => vec![address.into()],
            // The direct client checks what it resolves.
            (Some(Host::Domain(_)), None) => Vec::new(),
            (Some(Host::Domain(name)), Some(_)) => {
                ensure!(name.trim_end_matches('.').contains('.'), CLOSED);
                let found = self.hosts.look_up(name).await.unwrap_or_default();
                // The proxy may know a name that this host doesn't.
                ensure!(!found.is_empty() || !self.hosts.is_all_closed(), CLOSED);
                found
            }
            _ => return Err(anyhow!(CLOSED)),
        };
        for &address in &addresses {
            ensure!(self.hosts.is_open(address).await, CLOSED);
        }
        let is_allowed = |address| self.settings.allow.iter().any(|range| range.contains(address));
        let is_direct = !addresses.is_empty() && addresses.iter().all(is_allowed);
        let proxy = self.settings.proxy.as_ref().filter(|_| !is_direct);
        let make = async || {
            // It fails only if a provider is installed already.
            let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
            let builder =
                Client::builder().no_proxy().redirect(redirect::Policy::none()).http1_only();
            let builder = match proxy {
                Some(proxy) => builder.proxy(Proxy::all(proxy.0.clone())?),
                None => builder.dns_resolver(Arc::new(self.hosts.clone())),
            };
            builder.user_agent("sandboxd").pool_max_idle_per_host(AT_ONCE as usize).build()
        };
        Ok(self.clients[usize::from(proxy.is_some())].get_or_try_init(make).await?)
    }

    fn payload(&self, event: &Event) -> String {
        let label = match &*event.kind {
            kind::CREATED => "create",
            kind::UPDATED => "update",
            kind::PAUSED => "pause",
            kind::RESUMED => "resume",
            kind::CHECKPOINTED => "checkpoint",
            kind::KILLED => "kill",
            other => other.rsplit('.').next().unwrap_or_default(),
        };
        let payload = json!({
            "id": event.id,
            "version": "v2",
            "type": event.kind,
            "timestamp": event.at,
            "event_category": event.category(),
            "event_label": label,
            "event_data": event.details.data,
            "sandbox_id": event.sandbox_id,
            "sandbox_execution_id": event.sandbox_id,
            "sandbox_template_id": event.details.template_id,
            "sandbox_build_id": event.details.build_id,
            "sandbox_team_id": event.team,
            "events_ttl_days": self.recorder.settings.retention_days,
            "key": event.details.key,
        });
        payload.to_string()
    }
}

/// Finds hosts as sandboxes do.
#[derive(Clone, Debug)]
struct Hosts(Arc<(Resolver, AddressFilter)>);

impl Hosts {
    async fn look_up(&self, name: &str) -> std::io::Result<Vec<IpAddr>> {
        // Without the dot, the resolver would try the host's search domains.
        let mut found =
            self.0.0.look_up_unfiltered(&format!("{}.", name.trim_end_matches('.'))).await?;
        found.retain(IpAddr::is_ipv4);
        Ok(found)
    }

    fn is_all_closed(&self) -> bool {
        self.0.1.denies_everything()
    }

    async fn is_open(&self, address: IpAddr) -> bool {
        matches!(address, IpAddr::V4(it) if self.0.1.admits(it).await)
    }
}

impl Resolve for Hosts {
    fn resolve(&self, name: Name) -> Resolving {
        let hosts = self.clone();
        Box::pin(async move {
            let mut open = Vec::new();
            for address in hosts.look_up(name.as_str()).await? {
                open.extend(hosts.is_open(address).await.then_some(SocketAddr::new(address, 0)));
            }
            if open.is_empty() {
                Err(CLOSED.into())
            } else {
                Ok(Box::new(open.into_iter()) as Addrs)
            }
        })
    }
}
