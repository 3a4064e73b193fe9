//! All keys and teams, as the database had them at one moment.

use std::collections::HashMap;
use std::sync::Arc;

use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;
use guest_protocol::{Access, secrets_match};
use sandboxd_store::{KeyRecord, Store, TeamId, TeamRecord, TeamState, now};
use tokio_util::sync::CancellationToken;

use super::key::{Grant, ID_LENGTH, Key, OPERATOR_ID, Signature};

#[derive(Debug)]
pub struct KeyTable {
    version: String,
    by_hash: HashMap<String, Arc<Key>>,
    /// Those that can have tokens.
    by_id: HashMap<String, Arc<Key>>,
    teams: HashMap<TeamId, Team>,
    pub operator: Arc<Key>,
}

#[derive(Debug)]
struct Team {
    keys: Vec<Arc<Key>>,
    /// It is none while the team is suspended, and is cancelled when it becomes so.
    active: Option<CancellationToken>,
    /// The same, for the time until the team first loses a key. So long, a sandbox's own secrets
    /// serve as tokens, since clients may hold them from an earlier release.
    takes_secrets: Option<CancellationToken>,
}

impl KeyTable {
    pub(super) fn empty(operator: Arc<Key>) -> Self {
        let (version, by_hash, by_id, teams) = Default::default();
        Self { version, by_hash, by_id, teams, operator }
    }

    /// Returns none if nothing has changed.
    pub(super) async fn updated(&self, store: &Store) -> sandboxd_store::Result<Option<Self>> {
        let version = store.keys_version().await?;
        if version == self.version {
            return Ok(None);
        }
        Ok(Some(self.with(version, store.keys().await?, store.teams().await?)))
    }

    /// What is in both tables keeps its token of cancellation.
    fn with(&self, version: String, keys: Vec<KeyRecord>, teams: Vec<TeamRecord>) -> Self {
        let mut new = Self { version, ..Self::empty(self.operator.clone()) };
        let (keys, expired): (Vec<_>, Vec<_>) =
            keys.into_iter().partition(|it| it.options.expires_at.is_none_or(|at| at > now()));
        for record in teams {
            let has_lost_key =
                record.has_removed_key || expired.iter().any(|key| key.team_id == record.id);
            let old = self.teams.get(&record.id);
            let carry = |is_valid: bool, of: fn(&Team) -> &Option<CancellationToken>| {
                is_valid.then(|| old.and_then(|old| of(old).clone()).unwrap_or_default())
            };
            let team = Team {
                keys: Vec::new(),
                active: carry(record.state == TeamState::Active, |it| &it.active),
                takes_secrets: carry(!has_lost_key, |it| &it.takes_secrets),
            };
            new.teams.insert(record.id, team);
        }
        for record in keys {
            let key = self.by_hash.get(&record.hash).cloned().unwrap_or_else(|| Key::of(&record));
            key.name.lock().clone_from(&record.options.name);
            if !key.is_read_only {
                new.teams.entry(record.team_id).and_modify(|team| team.keys.push(key.clone()));
                new.by_id.insert(record.id, key.clone());
            }
            new.by_hash.insert(record.hash, key);
        }
        new
    }

    /// Ends the access that this table has given and the newer one doesn't.
    pub(super) fn revoke_all_but(&self, new: &Self) {
        let removed = self.by_hash.iter().filter(|(hash, _)| !new.by_hash.contains_key(*hash));
        removed.for_each(|(_, key)| key.removed.cancel());
        for (id, old) in &self.teams {
            let new = new.teams.get(id);
            if new.is_none_or(|it| it.active.is_none()) {
                old.active.iter().for_each(CancellationToken::cancel);
            }
            if new.is_none_or(|it| it.takes_secrets.is_none()) {
                old.takes_secrets.iter().for_each(CancellationToken::cancel);
            }
        }
    }

    pub fn by_hash(&self, hash: &str) -> Option<Arc<Key>> {
        self.by_hash.get(hash).cloned()
    }

    /// Finds a key that may act for the team.
    pub fn by_id(&self, team: &TeamId, id: &str) -> Option<&Arc<Key>> {
        let key = if id == OPERATOR_ID { &self.operator } else { self.by_id.get(id)? };
        key.team.as_ref().is_none_or(|own| own == team).then_some(key)
    }

    /// The access that anybody has to a team's sandboxes. There is none while it is suspended.
    pub fn admit(&self, team: &TeamId) -> Option<Grant> {
        self.teams.get(team)?.active.as_ref().map(Grant::until)
    }

    pub fn check(&self, team: &TeamId, secret: &str, token: &[u8]) -> Option<Grant> {
        if secrets_match(token, secret.as_bytes()) {
            return self.teams.get(team)?.takes_secrets.as_ref().map(Grant::until);
        }
        let key = self.by_id(team, str::from_utf8(token.get(..ID_LENGTH)?).ok()?)?;
        secrets_match(token, key.token(secret).as_bytes()).then(|| key.grant())
    }

    /// Finds the key whose token for this volume the headers have.
    pub fn by_volume_token(&self, volume_id: &str, headers: &HeaderMap) -> Option<Arc<Key>> {
        let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
        let id = token.get(..ID_LENGTH).filter(|_| scheme.eq_ignore_ascii_case("bearer"))?;
        let key = if id == OPERATOR_ID { &self.operator } else { self.by_id.get(id)? };
        secrets_match(token.as_bytes(), key.volume_token(volume_id).as_bytes()).then(|| key.clone())
    }

    /// The operator may look into a suspended team's sandboxes.
    pub fn is_operators_token(&self, secret: &str, token: &[u8]) -> bool {
        token.starts_with(OPERATOR_ID.as_bytes())
            && secrets_match(token, self.operator.token(secret).as_bytes())
    }

    /// A signature doesn't say whose token has made it, so each of the team's keys is tried.
    pub fn check_signature(
        &self,
        team: &TeamId,
        secret: &str,
        signature: &Signature,
    ) -> Option<(Grant, Access)> {
        let team = self.teams.get(team)?;
        let by_key =
            |key: &Arc<Key>| signature.made_with(&key.token(secret)).map(|it| (key.grant(), it));
        let by_secret =
            || Some((Grant::until(team.takes_secrets.as_ref()?), signature.made_with(secret)?));
        team.keys.iter().find_map(by_key).or_else(by_secret)
    }

    /// How many tokens [`Self::check_signature`] tries.
    pub fn tokens_of(&self, team: &TeamId) -> usize {
        self.teams.get(team).map_or(0, |team| team.keys.len()).max(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EXPIRED: &str = "x";

    fn table(old: &KeyTable, keys: &[(&str, &str)], has_removed_key: bool) -> KeyTable {
        let key = |(letter, team): &(&str, &str)| KeyRecord {
            id: letter.repeat(ID_LENGTH),
            team: (*team).into(),
            team_id: (*team).to_owned().into(),
            hash: format!("hash of {letter}"),
            suffix: String::new(),
            created_at: jiff::Timestamp::UNIX_EPOCH,
            last_used_at: None,
            options: sandboxd_store::KeyOptions {
                expires_at: (*letter == EXPIRED).then(now),
                ..Default::default()
            },
        };
        let team = |name: &str| TeamRecord {
            id: name.to_owned().into(),
            name: name.into(),
            state: TeamState::Active,
            has_removed_key,
            quotas: Default::default(),
        };
        let new =
            old.with(String::new(), keys.iter().map(key).collect(), ["t", "u"].map(team).into());
        old.revoke_all_but(&new);
        new
    }

    #[test]
    fn once_a_key_has_expired_a_sandboxs_own_secret_is_no_token() {
        let (team, empty) = ("t".to_owned().into(), KeyTable::empty(Key::of_operator("root")));
        let takes_secret =
            |keys| table(&empty, keys, false).check(&team, "secret", b"secret").is_some();
        assert!(
            takes_secret(&[("a", "t"), (EXPIRED, "u")])
                && !takes_secret(&[("a", "t"), (EXPIRED, "t")])
        );
    }

    #[test]
    fn a_token_opens_one_secret_of_one_team_for_as_long_as_its_key_lasts() {
        let (team, empty) = ("t".to_owned().into(), KeyTable::empty(Key::of_operator("root")));
        let before = table(&empty, &[("a", "t"), ("b", "t"), ("c", "u")], false);
        let [a, b, other_teams] =
            ["a", "b", "c"].map(|it| before.by_hash[&format!("hash of {it}")].token("secret"));
        let check = |table: &KeyTable, token: &str| table.check(&team, "secret", token.as_bytes());
        let swapped = format!("{}{}", &b[..ID_LENGTH], &a[ID_LENGTH..]);
        for wrong in [&other_teams, &swapped, &a[..63], ""] {
            assert!(check(&before, wrong).is_none(), "{wrong}");
        }
        assert!(before.check(&team, "another", a.as_bytes()).is_none());

        let tokens = [&a, &b, "secret"];
        let grants = tokens.map(|token| check(&before, token).unwrap());
        let after = table(&before, &[("b", "t")], true);
        assert_eq!(grants.map(|it| it.revocations[0].is_cancelled()), [true, false, true]);
        assert_eq!(tokens.map(|token| check(&after, token).is_some()), [false, true, false]);
    }
}
