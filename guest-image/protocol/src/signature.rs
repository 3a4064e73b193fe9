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
        let Some(signature) = &self.signature else {
            return false;
        };
        let operation = match access {
            Access::Read => "read",
            Access::Write => "write",
        };
        let path = self.path.as_deref().unwrap_or_default();
        let user = self.username.as_deref().unwrap_or_default();
        let mut text = format!("{path}:{operation}:{user}:{token}");
        if let Some(expiry) = self.signature_expiration {
            text += &format!(":{expiry}");
        }
        let digest = BASE64_STANDARD_NO_PAD.encode(Sha256::digest(text));
        secrets_match(signature.as_bytes(), format!("v1_{digest}").as_bytes())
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
