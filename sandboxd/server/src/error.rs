//! Errors as E2B's clients parse them: `{"code": <status>, "message": <text>}`.

use std::time::Duration;

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use sandboxd_api::{ErrorBody, TooMuchMetadata, UnknownFields};
use sandboxd_common::Error;

/// A message may quote the caller's input.
const MAX_MESSAGE_BYTES: usize = 2000;

#[derive(Clone, Debug)]
pub struct ApiError {
    status: StatusCode,
    message: String,
    /// For the few errors that E2B's clients tell apart by more than their status.
    error_code: Option<&'static str>,
    retry_after_seconds: u64,
    /// The setting of `[clients]` that has refused the request.
    limit: Option<&'static str>,
    /// The id of the sandbox that a visitor has not found.
    missing: Option<String>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let mut message = message.into();
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        Self {
            status,
            message,
            error_code: None,
            retry_after_seconds: 1,
            limit: None,
            missing: None,
        }
    }

    pub fn over_limit(setting: &'static str, message: String) -> Self {
        Self { limit: Some(setting), ..Self::new(StatusCode::TOO_MANY_REQUESTS, message) }
    }

    pub fn retry_after(self, wait: Duration) -> Self {
        Self { retry_after_seconds: wait.as_secs() + 1, ..self }
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn status(&self) -> StatusCode {
        self.status
    }

    pub fn body(&self) -> ErrorBody {
        let (message, reason) = match self.missing {
            Some(_) => ("The sandbox was not found".into(), Some(self.message.clone())),
            None => (self.message.clone(), None),
        };
        let (code, error_code) = (self.status.as_u16(), self.error_code.map(Into::into));
        ErrorBody { code, message, error_code, sandbox_id: self.missing.clone(), reason }
    }

    /// Gives it the exact message of E2B's proxy, and makes its own the reason.
    pub fn for_visitor_of(self, id: &str) -> Self {
        Self { missing: Some(id.into()), ..self }
    }

    pub fn suspended() -> Self {
        Self::new(StatusCode::FORBIDDEN, "the server's operator has suspended this team")
    }

    pub fn invalid_volume_token() -> Self {
        let message = "the Authorization header has no valid bearer token for this volume";
        Self::new(StatusCode::UNAUTHORIZED, message)
    }

    pub fn unsupported(what: &str) -> Self {
        Self::new(StatusCode::NOT_IMPLEMENTED, format!("sandboxd does not support {what} yet"))
    }
}

/// Refuses an option that sandboxd doesn't have. `prefix` is the path of the object that it is in.
pub fn refuse_unknown(fields: &UnknownFields, prefix: &str) -> Result<(), ApiError> {
    match fields.first_in_use() {
        Some(name) => Err(ApiError::unsupported(&format!("the option {prefix}{name}"))),
        None => Ok(()),
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Invalid(_) => StatusCode::BAD_REQUEST,
            Error::NotFound(_) => StatusCode::NOT_FOUND,
            Error::Conflict(_) | Error::Gone(_) => StatusCode::CONFLICT,
            Error::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            Error::Unsupported(_) => StatusCode::NOT_IMPLEMENTED,
            Error::OverQuota(_) => StatusCode::TOO_MANY_REQUESTS,
            Error::Busy(_)
            | Error::Preparing(_)
            | Error::Unavailable(_)
            | Error::Unresponsive(_) => StatusCode::SERVICE_UNAVAILABLE,
            Error::DiskFull(_) => StatusCode::INSUFFICIENT_STORAGE,
            Error::Internal(_) => {
                tracing::error!("{error}");
                StatusCode::INTERNAL_SERVER_ERROR
            }
        };
        let error_code = match error {
            Error::Unresponsive(_) => Some("sandbox_snapshot_guest_agent_unresponsive"),
            // A second try would run into the client's own timeout, and hide this message.
            Error::Preparing(_) => Some("template_not_ready"),
            _ => None,
        };
        Self { error_code, ..Self::new(status, error.to_string()) }
    }
}

impl From<sandboxd_store::Error> for ApiError {
    fn from(error: sandboxd_store::Error) -> Self {
        Error::from(error).into()
    }
}

impl From<TooMuchMetadata> for ApiError {
    fn from(error: TooMuchMetadata) -> Self {
        Self::bad_request(error.to_string())
    }
}

impl From<anyhow::Error> for ApiError {
    fn from(error: anyhow::Error) -> Self {
        Error::from(error).into()
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        if let Some(setting) = self.limit {
            // It tells the daemon's refusal from that of a server in a sandbox.
            response.headers_mut().insert("sandboxd-limit", HeaderValue::from_static(setting));
        }
        if self.error_code.is_some() {
            // The client has already waited long for this answer.
            response.headers_mut().insert("should-retry", HeaderValue::from_static("false"));
        } else if matches!(
            self.status,
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE
        ) {
            response.headers_mut().insert(header::RETRY_AFTER, self.retry_after_seconds.into());
        }
        response
    }
}
