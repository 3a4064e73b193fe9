//! Why a request to the engine failed, in words for the caller.

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Unsupported(String),
    /// The team is at its limit.
    #[error("{0}")]
    OverQuota(String),
    /// The node is at one of its limits, or stopping.
    #[error("{0}")]
    Busy(String),
    #[error("{0:#}")]
    Internal(#[from] anyhow::Error),
}

impl Error {
    pub(crate) fn stopping() -> Self {
        Self::Busy("the daemon is stopping".into())
    }
}
