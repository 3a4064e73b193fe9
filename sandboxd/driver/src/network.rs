//! Connects guests to their teams' egress processes, and keeps those supplied with the secrets that
//! their guests may use, and no others.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use sandboxd_machine::egress_rules;
use sandboxd_net::Namespace;
use sandboxd_net::egress::{
    Attachment, Credentials, Egress, Rules, Secret, TeamEgress, certificate_of, host_roots,
    new_authority,
};
use sandboxd_store::{SandboxRecord, Store, TeamId};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

/// How soon a change to a secret that another node has made is noticed.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Networks {
    pub egress: Arc<Egress>,
    pub store: Store,
}

/// A sandbox's rules, and a process that is ready to apply them.
#[derive(Debug)]
pub struct Prepared {
    team: Arc<TeamEgress>,
    pub rules: Rules,
    /// The authority that the guest must trust, if its TLS is opened.
    pub certificate: Option<String>,
}

impl Prepared {
    /// A sandbox runs even if this fails, and the watch on its VM tries again.
    pub async fn attach(
        &self,
        record: &SandboxRecord,
        namespace: &Namespace,
    ) -> Option<Attachment> {
        let attached = self.team.attach(Some(&record.id), namespace, &self.rules).await;
        attached.inspect_err(|error| tracing::warn!("connecting egress: {error}")).ok()
    }
}

impl Networks {
    /// Only rules that need credentials make this ask the database.
    pub async fn prepare(&self, record: &SandboxRecord) -> Result<Prepared> {
        let (rules, team) =
            (egress_rules(&record.spec.network)?, self.egress.of_team(record.team.as_str()));
        let mut certificate = None;
        if rules.need_credentials() {
            let loaded = self.load(&team, rules.injection.references()).await?;
            let authority = loaded.authority.as_deref().filter(|_| !rules.injection.is_empty());
            certificate = authority.map(|pem| certificate_of(pem).into());
        }
        Ok(Prepared { team, rules, certificate })
    }

    /// For a guest that runs already.
    pub async fn attach(
        &self,
        record: &SandboxRecord,
        namespace: &Namespace,
    ) -> Option<Attachment> {
        let prepared = self.prepare(record).await;
        let prepared = prepared.inspect_err(|error| tracing::warn!("preparing egress: {error:#}"));
        prepared.ok()?.attach(record, namespace).await
    }

    /// Returns once this node's sandboxes use the team's secrets as they now are.
    pub async fn refresh(&self, team: &TeamId) -> Result<()> {
        match self.egress.teams_with_secrets().iter().find(|it| it.team == team.as_str()) {
            Some(team) => self.load(team, BTreeSet::new()).await.map(drop),
            None => Ok(()),
        }
    }

    /// It never returns.
    pub async fn keep_fresh(self: Arc<Self>) {
        loop {
            sleep(POLL_INTERVAL).await;
            let teams = self.egress.teams_with_secrets();
            // While the database is down, the secrets stay as they were.
            futures_util::future::join_all(teams.iter().map(|it| self.load(it, BTreeSet::new())))
                .await;
        }
    }

    /// Adds the secrets that are `wanted` to those that the process has, and renews them all.
    async fn load(
        &self,
        process: &TeamEgress,
        mut wanted: BTreeSet<String>,
    ) -> Result<Arc<Credentials>> {
        let (store, team) = (&self.store, TeamId::from(process.team.clone()));
        let change = process.begin_change().await;
        let (old, version) = (change.current(), store.secrets_version(&team).await?);
        wanted.extend(old.secrets.keys().cloned());
        if old.version == version && old.secrets.len() == wanted.len() {
            return Ok(old);
        }
        let authority = match old.authority.clone() {
            Some(authority) => authority,
            None => {
                store
                    .shared_secret(&format!("egress ca {}", process.team), &new_authority()?)
                    .await?
            }
        };
        let mut new = Credentials {
            authority: Some(authority),
            roots: spawn_blocking(host_roots).await?.into(),
            secrets: wanted.iter().map(|reference| (reference.clone(), None)).collect(),
            version,
        };
        for (secret, value) in store.secret_values(&team, |it| wanted.contains(it)).await? {
            new.secrets.insert(secret.reference, Some(Secret { name: secret.name, value }));
        }
        Ok(change.apply(new).await?)
    }
}
