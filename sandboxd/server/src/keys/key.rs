//! One API key, the tokens that are derived from it, and how long the access that they give lasts.

use std::future::pending;
use std::sync::Arc;

use guest_protocol::{Access, SignedUrl};
use jiff::Timestamp;
use parking_lot::Mutex;
use sandboxd_store::{Actor, KeyOptions, KeyRecord, TeamId, now};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

/// A token starts with its key's id, and is as long as a sandbox's own secret.
pub const ID_LENGTH: usize = 12;
const TOKEN_LENGTH: usize = 64;
pub const OPERATOR_ID: &str = "000000000000";

pub struct Key {
    pub id: String,
    /// The operator's key has none, and acts for any.
    pub team: Option<TeamId>,
    /// No token that is derived from such a key is valid.
    pub is_read_only: bool,
    /// Whether it may make and remove keys.
    pub is_admin: bool,
    pub(super) name: Mutex<String>,
    /// No guest knows it, so a sandbox's secret is not enough to make a token.
    secret: [u8; 32],
    pub(super) removed: CancellationToken,
}

impl std::fmt::Debug for Key {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("Key").field("id", &self.id).finish_non_exhaustive()
    }
}

impl Key {
    pub(super) fn of(record: &KeyRecord) -> Arc<Self> {
        let key = Self::new(&record.id, Some(record.team_id.clone()), &record.hash);
        let KeyOptions { is_read_only, is_admin, .. } = record.options;
        Arc::new(Self { is_read_only, is_admin, ..key })
    }

    pub(super) fn of_operator(key: &str) -> Arc<Self> {
        let key = Self::new(OPERATOR_ID, None, key);
        Arc::new(Self { is_admin: true, name: Mutex::new("operator".into()), ..key })
    }

    fn new(id: &str, team: Option<TeamId>, material: &str) -> Self {
        let secret = blake3::derive_key("sandboxd tokens of an API key", material.as_bytes());
        let (is_read_only, is_admin, name, removed) = Default::default();
        Self { id: id.into(), team, is_read_only, is_admin, name, secret, removed }
    }

    pub fn actor(&self) -> Actor {
        Actor { id: self.id.clone(), name: self.name.lock().clone() }
    }

    /// Access that lasts until the key is removed.
    pub fn grant(&self) -> Grant {
        Grant { revocations: vec![self.removed.clone()], expires_at: None, key: Some(self.actor()) }
    }

    /// What this key's holder gets in place of a secret.
    pub fn token(&self, secret: &str) -> String {
        let mut token =
            format!("{}{}", self.id, blake3::keyed_hash(&self.secret, secret.as_bytes()));
        token.truncate(TOKEN_LENGTH);
        token
    }

    pub fn volume_token(&self, volume_id: &str) -> String {
        self.token(&format!("volume {volume_id}"))
    }
}

/// Access that a token or a signed link has given.
#[derive(Clone, Debug, Default)]
pub struct Grant {
    /// Each of these ends it.
    pub(super) revocations: Vec<CancellationToken>,
    pub expires_at: Option<Timestamp>,
    /// The key that it was got with, if that is known.
    pub key: Option<Actor>,
}

impl Grant {
    pub(super) fn until(revocation: &CancellationToken) -> Self {
        Self { revocations: vec![revocation.clone()], ..Self::default() }
    }

    /// The result ends when either would.
    pub fn and(mut self, other: Self) -> Self {
        self.revocations.extend(other.revocations);
        self.key = other.key.or(self.key);
        Self { expires_at: self.expires_at.into_iter().chain(other.expires_at).min(), ..self }
    }

    pub async fn ended(self) {
        let revoked = self.revocations.iter().map(|it| Box::pin(it.cancelled()));
        let revoked = async {
            if self.revocations.is_empty() {
                pending::<()>().await;
            }
            futures_util::future::select_all(revoked).await;
        };
        let expired = async {
            match self.expires_at {
                Some(time) => {
                    sleep(now().duration_until(time).try_into().unwrap_or_default()).await
                }
                None => pending().await,
            }
        };
        tokio::select! {
            () = revoked => {}
            () = expired => {}
        }
    }
}

/// The signature of a URL for a file, ready to be tried with many tokens.
#[expect(missing_debug_implementations, reason = "it has only closures")]
pub struct Signature([(Access, TokenTest); 2]);

type TokenTest = Box<dyn Fn(&str) -> bool + Send + Sync>;

impl Signature {
    pub fn of(url: &SignedUrl) -> Self {
        Self([Access::Read, Access::Write].map(|it| (it, Box::new(url.checker(it)) as TokenTest)))
    }

    /// What it allows, if it was made with this token. The agent checks that against the request.
    pub fn made_with(&self, token: &str) -> Option<Access> {
        self.0.iter().find(|(_, test)| test(token)).map(|(access, _)| *access)
    }
}
