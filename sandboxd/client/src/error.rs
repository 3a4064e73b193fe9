//! Why a call failed.

use std::io;

use reqwest::StatusCode;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The URL, the key or an argument can't be used, so nothing was sent.
    #[error("{0}")]
    Invalid(String),
    /// No connection to the daemon could be made.
    #[error("{0}")]
    Unreachable(String),
    /// The daemon or a guest answered with an error.
    #[error("{message}")]
    Refused { status: StatusCode, message: String },
    /// The answer is not what sandboxd sends, or is too large.
    #[error("{0}")]
    Malformed(String),
    /// A command that had to succeed has failed. This has its stderr.
    #[error("{0}")]
    CommandFailed(String),
    #[error("{what}")]
    Io { what: &'static str, source: io::Error },
}

impl Error {
    /// Whether the call was refused with that status.
    pub fn is(&self, wanted: StatusCode) -> bool {
        matches!(self, Self::Refused { status, .. } if *status == wanted)
    }

    pub(crate) fn io<E>(what: &'static str) -> impl FnOnce(E) -> Self
    where
        E: std::error::Error + Send + Sync + 'static,
    {
        move |source| Self::Io { what, source: io::Error::other(source) }
    }

    /// Adds what to do about a sandbox that is missing.
    pub(crate) fn refused(status: StatusCode, message: &str) -> Self {
        let message = match message.split_once(" was not found") {
            Some((what, why)) if what.contains("sandbox ") => {
                match why.strip_prefix(": it is paused") {
                    Some(how) => {
                        let how = how.trim_end_matches(", and connect resumes it");
                        format!("{what} is paused{how}; run `sandboxd resume`")
                    }
                    None if why.contains("its timeout passed") => {
                        format!("{message}; give the next one a longer timeout")
                    }
                    None => format!("{message}; `sandboxd ls -a` lists those that exist"),
                }
            }
            _ => message.into(),
        };
        Self::Refused { status, message }
    }

    pub(crate) fn of_sending(error: reqwest::Error) -> Self {
        let Some(url) = error.url().filter(|_| error.is_connect()) else {
            return Self::io("calling the daemon")(error.without_url());
        };
        let origin = url.origin().ascii_serialization();
        let causes =
            std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
        let why = causes.last().map(ToString::to_string).unwrap_or_default();
        Self::Unreachable(if why.contains("certificate") {
            format!(
                "no daemon is trusted at {origin} ({why}); use the SANDBOXD_URL and \
                 SSL_CERT_FILE that `sandboxd env --https` prints"
            )
        } else {
            format!(
                "no daemon answers at {origin} ({why}); start it with `sandboxd serve` and \
                 wait until it is ready, or correct SANDBOXD_URL"
            )
        })
    }
}
