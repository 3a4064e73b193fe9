//! This error says why a snapshot can't be restored.

/// An error in the chain that blames a snapshot rather than the host. The snapshot is left
/// untouched.
#[derive(Debug, thiserror::Error)]
pub enum Refused {
    #[error("snapshot {0} is damaged")]
    Damaged(String),
    #[error("snapshot {0} can't be restored on this host")]
    Incompatible(String),
}
