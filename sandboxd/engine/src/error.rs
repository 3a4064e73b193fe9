//! Why a request to the engine failed, in words for the caller.

use std::io;
use std::sync::Arc;

use sandboxd_runtime::Unsavable;
use sandboxd_snapshot::Refused;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Unsupported(String),
    #[error("{0}")]
    TooLarge(String),
    /// The team is at its limit.
    #[error("{0}")]
    OverQuota(String),
    /// The node is at one of its limits, or stopping.
    #[error("{0}")]
    Busy(String),
    /// The guest's agent did not get its disk ready for a snapshot.
    #[error("{0}")]
    Unresponsive(String),
    #[error("{0}")]
    DiskFull(String),
    #[error("{0:#}")]
    Internal(Arc<anyhow::Error>),
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        if error.is::<Refused>() {
            return Self::Conflict(format!(
                "{error:#}. It was left as it is; a connect or a rollback with memory: false \
                 boots from its disk"
            ));
        }
        if error.is::<Unsavable>() {
            return Self::Unsupported(format!("{error:#}; only the disk can be saved"));
        }
        let is_full = |cause: &io::Error| cause.kind() == io::ErrorKind::StorageFull;
        if error.chain().filter_map(|cause| cause.downcast_ref()).any(is_full) {
            return Self::DiskFull(format!("{error:#}"));
        }
        Self::Internal(error.into())
    }
}

impl Error {
    pub(crate) fn stopping() -> Self {
        Self::Busy("the daemon is stopping".into())
    }
}
