//! Whose a sandbox is, also one that has ended or is on another node.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::http::request::Parts;
use guest_protocol::{ENVD_PORT, secrets_match};
use parking_lot::Mutex;
use sandboxd_api::TRAFFIC_TOKEN_HEADER;
use sandboxd_store::{SandboxRecord, TeamId};

use crate::app::App;
use crate::limits::Account;
use crate::proxy::has_access_token;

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
    pub fn payers(&self, port: Option<u16>, parts: &Parts) -> Vec<Account> {
        let has_token = match port {
            Some(ENVD_PORT) => self
                .access_token
                .as_ref()
                .is_some_and(|token| has_access_token(&parts.headers, &parts.uri, token)),
            _ => (self.traffic_token.as_ref().zip(parts.headers.get(TRAFFIC_TOKEN_HEADER)))
                .is_some_and(|(token, given)| secrets_match(given.as_bytes(), token.as_bytes())),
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
