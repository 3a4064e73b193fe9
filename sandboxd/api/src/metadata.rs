//! The labels that users give to sandboxes and snapshots.

use std::collections::BTreeMap;

const MAX_BYTES: usize = 64 << 10;
const MAX_KEYS: usize = 1000;

/// A value sets its label, and null removes it. Other labels stay.
pub type MetadataChanges = BTreeMap<String, Option<String>>;

#[derive(Debug, thiserror::Error)]
#[error("metadata may have at most {} KiB, in at most {MAX_KEYS} keys", MAX_BYTES >> 10)]
pub struct TooMuchMetadata;

pub fn check_metadata(metadata: &BTreeMap<String, String>) -> Result<(), TooMuchMetadata> {
    let bytes: usize = metadata.iter().map(|(key, value)| key.len() + value.len()).sum();
    (bytes <= MAX_BYTES && metadata.len() <= MAX_KEYS).then_some(()).ok_or(TooMuchMetadata)
}

pub fn change_metadata(
    metadata: &BTreeMap<String, String>,
    changes: MetadataChanges,
) -> Result<BTreeMap<String, String>, TooMuchMetadata> {
    let mut changed = metadata.clone();
    for (key, value) in changes {
        match value {
            Some(value) => changed.insert(key, value),
            None => changed.remove(&key),
        };
    }
    check_metadata(&changed).map(|()| changed)
}
