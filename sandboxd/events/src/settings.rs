//! The section `[events]` of the config.

use std::num::{NonZeroU16, NonZeroU32};

use serde::Deserialize;

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub retention_days: NonZeroU16,
    /// For each of a team's categories, so that a flood of one kind pushes out no other.
    pub max_mib: NonZeroU32,
    /// A webhook that fails is tried again after this long, and then after ever longer.
    pub retry_seconds: NonZeroU16,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            retention_days: 7.try_into().expect("not zero"),
            max_mib: 256.try_into().expect("not zero"),
            retry_seconds: 10.try_into().expect("not zero"),
        }
    }
}
