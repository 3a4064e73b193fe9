//! Why a request failed, in words for the caller. The server maps each variant to an HTTP status.

use std::io;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;
use sandboxd_runtime::Unsavable;
use sandboxd_snapshot::Refused;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Nodes of different releases send this to each other, so variants may only be added.
#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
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
    /// A create has waited as long as its client will for a template or an image.
    #[error("{0}")]
    Preparing(String),
    /// The database, the bucket or another node gave no answer.
    #[error("{0}")]
    Unavailable(String),
    /// A snapshot was lost with its node.
    #[error("{0}")]
    Gone(String),
    /// The guest's agent did not get its disk ready for a snapshot.
    #[error("{0}")]
    Unresponsive(String),
    #[error("{0}")]
    DiskFull(String),
    #[error("{0:#}")]
    Internal(#[serde(serialize_with = "as_text", deserialize_with = "of_text")] Arc<anyhow::Error>),
}

fn as_text<S: Serializer>(error: &anyhow::Error, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(&format!("{error:#}"))
}

fn of_text<'de, D: Deserializer<'de>>(text: D) -> Result<Arc<anyhow::Error>, D::Error> {
    String::deserialize(text).map(|text| anyhow::Error::msg(text).into())
}

/// Chooses the variant by the typed errors in the chain of causes.
impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        match error.downcast_ref() {
            None | Some(Self::Internal(_)) => {}
            // These say which step has failed. The others are meant to be shown as they are.
            Some(Self::DiskFull(_)) => return Self::DiskFull(format!("{error:#}")),
            Some(Self::Conflict(_)) => return Self::Conflict(format!("{error:#}")),
            Some(typed) => return typed.clone(),
        }
        let database = error.downcast_ref();
        if let Some(sandboxd_store::Error::Unavailable(_)) = database {
            // The cause names the operator's hosts, so it goes only to the log.
            tracing::debug!("{error:#}");
            return Self::Unavailable("the database is not available; try again later".into());
        }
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
        if matches!(database, Some(sandboxd_store::Error::DiskFull(_)))
            || error.chain().filter_map(|cause| cause.downcast_ref()).any(is_full)
        {
            return Self::DiskFull(format!("{error:#}"));
        }
        Self::Internal(error.into())
    }
}

impl From<sandboxd_store::Error> for Error {
    fn from(error: sandboxd_store::Error) -> Self {
        anyhow::Error::new(error).into()
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        anyhow::Error::new(error).into()
    }
}

const PANICKED: &str = "sandboxd has met a bug of its own; its log has the details";

/// Turns a panic into an error, so that whoever runs `work` can still tidy up after it.
pub async fn catch_panic<T>(work: impl Future<Output = T>) -> anyhow::Result<T> {
    AssertUnwindSafe(work).catch_unwind().await.map_err(|_| anyhow::Error::msg(PANICKED))
}

impl Error {
    pub fn panicked() -> Self {
        anyhow::Error::msg(PANICKED).into()
    }

    pub fn stopping() -> Self {
        Self::Busy("the daemon is stopping".into())
    }
}
