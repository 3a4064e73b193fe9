//! The API's calls for sandboxes.

use reqwest::{Method, StatusCode, Upgraded, header};
use sandboxd_api::{
    BrowserAction, BrowserEndpoint, BrowserView, ChangeMetadata, Connect, Connection, Fork,
    ForkOutcome, IDEMPOTENCY_KEY_HEADER, ListedSandbox, LogEntry, LogFilter, Logs, MetadataChanges,
    NewPreview, NewSandbox, NewSnapshot, OpenBrowser, Overview, Paging, Pause, Preview, Quotas,
    Refresh, Revision, Rollback, SandboxDetail, SandboxFilter, SandboxState, Snapshot, SshServer,
    TUNNEL_PROTOCOL, TeamFilter, TunnelPort,
};

use crate::client::{Client, send};
use crate::error::{Error, Result};
use crate::guest::Guest;
use crate::http::open;

const ID_LENGTH: usize = 24;

impl Client {
    /// It waits for a template that is built at its first use, and for a pull.
    pub async fn create(&self, new: &NewSandbox, idempotency_key: Option<&str>) -> Result<Guest> {
        let create = || {
            let request = self.request(Method::POST, &["v2", "sandboxes"]).json(new);
            send::<Connection>(match idempotency_key {
                Some(key) => request.header(IDEMPOTENCY_KEY_HEADER, key),
                None => request,
            })
        };
        let created = match create().await {
            Err(error) if error.is(StatusCode::SERVICE_UNAVAILABLE) => {
                // If this fails, the second create says what is wrong.
                let image = new.image.clone().unwrap_or(new.template_id.clone());
                let _ = match (&new.image, new.image_registry.clone()) {
                    (None, None) => self.prepare_template(&image).await,
                    (_, image_registry) => {
                        self.pull(&sandboxd_api::NewPull { image, image_registry }).await
                    }
                };
                create().await?
            }
            created => created?,
        };
        Ok(Guest::new(self, created.identity, created.access))
    }

    /// Resumes the sandbox if it is paused. It then runs for at least that long.
    pub async fn connect(&self, id: &str, seconds: u32) -> Result<Guest> {
        let body = Connect { timeout: Some(seconds), ..Connect::default() };
        let found: Connection = self.post(&["v2", "sandboxes", id, "connect"], &body).await?;
        Ok(Guest::new(self, found.identity, found.access))
    }

    /// Unlike `connect`, this changes nothing about the sandbox.
    pub async fn guest(&self, id_or_prefix: &str) -> Result<Guest> {
        let found = self.sandbox(&self.resolve(id_or_prefix).await?).await?;
        Ok(Guest::new(self, found.listed.identity, found.access))
    }

    pub async fn sandbox(&self, id: &str) -> Result<SandboxDetail> {
        self.get(&["sandboxes", id], &()).await
    }

    pub async fn sandboxes(&self, filter: &SandboxFilter) -> Result<Vec<ListedSandbox>> {
        self.list(&["v2", "sandboxes"], filter).await
    }

    /// Completes the start of an id. A prefix that matches no sandbox is returned unchanged, so
    /// that the daemon can say what has become of it.
    pub async fn resolve(&self, prefix: &str) -> Result<String> {
        let prefix = prefix.trim().to_ascii_lowercase();
        if prefix.is_empty() || !prefix.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            let why = format!("'{prefix}' is not the id of a sandbox; `sandboxd ls -a` lists them");
            return Err(Error::Invalid(why));
        }
        if prefix.len() >= ID_LENGTH {
            return Ok(prefix);
        }
        let all = self.sandboxes(&SandboxFilter::default()).await?;
        let ids = all.iter().map(|it| &it.identity.sandbox_id).filter(|id| id.starts_with(&prefix));
        match ids.collect::<Vec<_>>()[..] {
            [] => Ok(prefix),
            [id] => Ok(id.clone()),
            ref several => Err(Error::Invalid(format!(
                "{} ids start with '{prefix}'; give more of it",
                several.len()
            ))),
        }
    }

    /// It is no error if the sandbox is paused already.
    pub async fn pause(&self, id: &str) -> Result<()> {
        match self.post(&["sandboxes", id, "pause"], &Pause::default()).await {
            Err(error)
                if error.is(StatusCode::CONFLICT)
                    && self.sandbox(id).await?.listed.state == SandboxState::Paused =>
            {
                Ok(())
            }
            paused => paused,
        }
    }

    /// Lets the sandbox run for at least that long.
    pub async fn refresh(&self, id: &str, seconds: u32) -> Result<()> {
        let body = Refresh { duration: Some(seconds), ..Refresh::default() };
        self.post(&["sandboxes", id, "refreshes"], &body).await
    }

    pub async fn kill(&self, id: &str) -> Result<()> {
        self.delete(&["sandboxes", id]).await
    }

    pub async fn fork(&self, id: &str, fork: &Fork) -> Result<Vec<ForkOutcome>> {
        self.post(&["sandboxes", id, "fork"], fork).await
    }

    pub async fn snapshot(&self, id: &str, new: &NewSnapshot) -> Result<Snapshot> {
        self.post(&["sandboxes", id, "snapshots"], new).await
    }

    pub async fn resize(&self, id: &str, size: &sandboxd_api::Resize) -> Result<()> {
        let request = self.request(Method::POST, &["sandboxd", "v1", "sandboxes", id, "resize"]);
        send(request.json(size)).await
    }

    pub async fn change_metadata(&self, id: &str, metadata: MetadataChanges) -> Result<()> {
        let request = self.request(Method::PATCH, &["sandboxd", "v1", "sandboxes", id, "metadata"]);
        send(request.json(&ChangeMetadata { metadata })).await
    }

    pub async fn preview(&self, id: &str, new: &NewPreview) -> Result<Preview> {
        self.post(&["sandboxd", "v1", "sandboxes", id, "preview"], new).await
    }

    /// Opens a TCP connection to a port of the sandbox.
    pub async fn tunnel(&self, id: &str, port: u16) -> Result<Upgraded> {
        let request = (self.request(Method::GET, &["sandboxd", "v1", "sandboxes", id, "tunnel"]))
            .query(&TunnelPort { port })
            .header(header::CONNECTION, "upgrade")
            .header(header::UPGRADE, TUNNEL_PROTOCOL);
        open(request).await?.upgrade().await.map_err(Error::io("opening a tunnel"))
    }

    pub async fn install_ssh_server(&self, id: &str) -> Result<SshServer> {
        send(self.request(Method::POST, &["sandboxd", "v1", "sandboxes", id, "ssh-server"])).await
    }

    /// The teams' names. It takes the operator's key.
    pub async fn teams(&self, filter: &TeamFilter) -> Result<Vec<String>> {
        self.get(&["sandboxd", "v1", "teams"], filter).await
    }

    pub async fn roll_back(&self, id: &str, to: Revision) -> Result<Connection> {
        let body = match to {
            Revision::Step(step) => Rollback { step: Some(step), ..Rollback::default() },
            Revision::Snapshot(name) => Rollback { snapshot_id: Some(name), ..Rollback::default() },
        };
        self.post(&["sandboxd", "v1", "sandboxes", id, "rollback"], &body).await
    }

    pub async fn logs(&self, id: &str, filter: &LogFilter) -> Result<Vec<LogEntry>> {
        Ok(self.get::<Logs>(&["v2", "sandboxes", id, "logs"], filter).await?.logs)
    }

    pub async fn open_browser(&self, id: &str, how: &OpenBrowser) -> Result<BrowserEndpoint> {
        self.post(&["sandboxd", "v1", "sandboxes", id, "browser"], how).await
    }

    pub async fn act_in_browser(&self, id: &str, action: &BrowserAction) -> Result<BrowserView> {
        self.post(&["sandboxd", "v1", "sandboxes", id, "browser-actions"], action).await
    }

    pub async fn overview(&self) -> Result<Overview> {
        self.get(&["sandboxd", "v1", "overview"], &()).await
    }

    pub async fn quotas(&self) -> Result<Quotas> {
        self.get(&["sandboxd", "v1", "quotas"], &()).await
    }

    /// Fails with 401 unless the daemon knows the key.
    pub async fn check_key(&self) -> Result<()> {
        let one = Paging { limit: Some(1), next_token: None };
        self.get::<Vec<ListedSandbox>>(&["v2", "sandboxes"], &one).await.map(drop)
    }
}
