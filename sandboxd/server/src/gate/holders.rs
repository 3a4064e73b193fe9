//! Whose a sandbox is, also one that has ended or is on another node.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::http::request::Parts;
use guest_protocol::{ENVD_PORT, TOKEN_HEADER};
use parking_lot::Mutex;
use sandboxd_api::TRAFFIC_TOKEN_HEADER;
use sandboxd_store::{SandboxRecord, TeamId};

use crate::app::App;
use crate::keys::Signature;
use crate::limits::Account;
use crate::proxy::signed_url;

const MAX_REMEMBERED: usize = 32_768;
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);

/// None of this changes in a sandbox's life.
#[derive(Debug)]
pub struct Holder {
    id: String,
    team: TeamId,
    access_token: Option<String>,
    traffic_token: Option<String>,
}

impl Holder {
    fn of(record: &SandboxRecord) -> Arc<Self> {
        Arc::new(Self {
            id: record.id.clone(),
            team: record.team.clone(),
            access_token: record.access_token.clone(),
            traffic_token: record.traffic_token.clone(),
        })
    }

    /// Who pays for a request to this port, or with no port, to the sandbox's browser.
    pub fn payers(&self, app: &App, port: Option<u16>, parts: &Parts) -> Vec<Account> {
        let (keys, team) = (app.keys.table(), &self.team);
        let has = |secret: &Option<String>, header| {
            (secret.as_ref().zip(parts.headers.get(header)))
                .is_some_and(|(secret, given)| keys.check(team, secret, given.as_bytes()).is_some())
        };
        let is_signed = || {
            (self.access_token.as_ref().zip(signed_url(&parts.uri))).is_some_and(|(secret, url)| {
                keys.check_signature(team, secret, &Signature::of(&url)).is_some()
            })
        };
        let has_token = match port {
            Some(ENVD_PORT) => has(&self.access_token, TOKEN_HEADER) || is_signed(),
            _ => has(&self.traffic_token, TRAFFIC_TOKEN_HEADER),
        };
        match has_token {
            true => vec![Account::Team(self.team.clone())],
            false => {
                vec![Account::VisitorsOf(self.id.clone()), Account::Visitors(self.team.clone())]
            }
        }
    }
}

#[derive(Debug, Default)]
pub struct Holders(Mutex<HashMap<String, Arc<Holder>>>);

impl Holders {
    pub fn find(&self, app: &App, id: &str) -> Option<Arc<Holder>> {
        match app.sandboxes.find(id) {
            Some(sandbox) => Some(Holder::of(&sandbox.record())),
            None => self.0.lock().get(id).cloned(),
        }
    }

    /// Asks the database, and remembers the answer.
    pub async fn look_up(&self, app: &App, id: &str) -> Option<Arc<Holder>> {
        let record = tokio::time::timeout(LOOKUP_TIMEOUT, app.store.sandbox(id)).await;
        let holder = Holder::of(&record.ok()?.ok()??);
        let mut remembered = self.0.lock();
        if remembered.len() >= MAX_REMEMBERED {
            remembered.clear();
        }
        remembered.insert(id.into(), holder.clone());
        Some(holder)
    }
}
