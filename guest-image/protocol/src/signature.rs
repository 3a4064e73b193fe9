//! E2B's signed file URLs. The agent checks them, and the proxy routes by them.

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

/// The query of a `/files` request.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct SignedUrl {
    pub path: Option<String>,
    pub username: Option<String>,
    pub signature: Option<String>,
    pub signature_expiration: Option<i64>,
}

impl SignedUrl {
    /// Whether the holder of `token` signed this URL for `access`. Expiry is not checked.
    pub fn is_signed_by(&self, token: &str, access: Access) -> bool {
        self.checker(access)(token)
    }

    /// The same test, for trying many tokens. It hashes the path only once.
    pub fn checker(&self, access: Access) -> impl Fn(&str) -> bool + use<> {
        let encoded = self.signature.as_deref().and_then(|it| it.strip_prefix("v1_"));
        let digest = encoded.and_then(|it| BASE64_STANDARD_NO_PAD.decode(it).ok());
        let hash = self.hasher(access);
        move |token| digest.as_ref().is_some_and(|digest| secrets_match(digest, &hash(token)))
    }

    /// Returns the signature that the holder of `token` would give this URL.
    pub fn sign(&self, token: &str, access: Access) -> String {
        format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(self.hasher(access)(token)))
    }

    fn hasher(&self, access: Access) -> impl Fn(&str) -> [u8; 32] + use<> {
        let operation = match access {
            Access::Read => "read",
            Access::Write => "write",
        };
        let path = self.path.as_deref().unwrap_or_default();
        let user = self.username.as_deref().unwrap_or_default();
        let before = Sha256::new_with_prefix(format!("{path}:{operation}:{user}:"));
        let after = self.signature_expiration.map(|it| format!(":{it}")).unwrap_or_default();
        move |token| before.clone().chain_update(token).chain_update(&after).finalize().into()
    }
}

/// Compares in time that doesn't depend on where the two differ.
pub fn secrets_match(given: &[u8], expected: &[u8]) -> bool {
    given.ct_eq(expected).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_from_the_stock_client_covers_every_part_of_the_url() {
        let url = SignedUrl {
            path: Some("/a".into()),
            signature: Some("v1_2/gNbgFPxFSqkheS/SD0NHlzA121E/nxkOtc/ovxeoI".into()),
            ..SignedUrl::default()
        };
        assert!(url.is_signed_by("tok", Access::Read));
        assert_eq!(url.signature, Some(url.sign("tok", Access::Read)));
        assert!(!url.is_signed_by("tok", Access::Write));
        assert!(!url.is_signed_by("other", Access::Read));

        let changes: [fn(&mut SignedUrl); 4] = [
            |url| url.path = Some("/b".into()),
            |url| url.username = Some("root".into()),
            |url| url.signature_expiration = Some(1),
            |url| url.signature = None,
        ];
        for change in changes {
            let mut changed = url.clone();
            change(&mut changed);
            assert!(!changed.is_signed_by("tok", Access::Read), "{changed:?}");
        }
    }
}
