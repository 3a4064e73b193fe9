//! Limits how many size variants a team keeps in use. A node keeps only `limits.variants` built,
//! and can't remove one that a sandbox or a snapshot needs.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use sandboxd_common::Result;
use sandboxd_store::{Quota, TeamId};

use crate::Admission;

/// The variants that creates under way have asked for, once for each create.
pub type VariantClaims = Arc<Mutex<Vec<(TeamId, String)>>>;

/// Counts a variant as a team's until this is dropped. By then, its sandbox's row must do that.
#[derive(Debug)]
pub struct VariantClaim {
    claims: VariantClaims,
    own: (TeamId, String),
}

impl Drop for VariantClaim {
    fn drop(&mut self) {
        let mut claims = self.claims.lock();
        if let Some(own) = claims.iter().position(|it| *it == self.own) {
            claims.swap_remove(own);
        }
    }
}

impl Admission {
    /// Fails if the team doesn't use the variant `id` yet, and may not use one more.
    pub async fn claim_variant(&self, team: &TeamId, id: &str) -> Result<VariantClaim> {
        let own = (team.clone(), id.to_owned());
        // The claims are read before the rows, so that none is missed as it becomes a row.
        let mut others: BTreeSet<_> = {
            let mut claims = self.variant_claims.lock();
            claims.push(own.clone());
            claims.iter().filter(|it| it.0 == *team && it.1 != id).map(|it| it.1.clone()).collect()
        };
        let claim = VariantClaim { claims: self.variant_claims.clone(), own };
        others.extend(self.store.variants_in_use(Some(team)).await?.into_values().flatten());
        let most = self.quota(team, Quota::Variants).unwrap_or(u32::MAX);
        if others.len() >= most as usize && !others.contains(id) {
            let state = format!("uses {} templates in other sizes than their own", others.len());
            let advice = "ask for one of those sizes, or end the sandboxes and snapshots of one";
            return Err(self.over_quota(team, Quota::Variants, &state, advice));
        }
        Ok(claim)
    }
}
