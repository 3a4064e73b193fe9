//! Decides whether a request to a registry is repeated, and when.

use std::time::{Duration, SystemTime};

use reqwest::{Response, StatusCode, header};

const FIRST_DELAY: Duration = Duration::from_millis(250);
const MAX_RETRIES: u32 = 6;
/// A registry that asks for a longer wait has used up its allowance, which the user should hear.
const MAX_DELAY: Duration = Duration::from_secs(120);

#[derive(Debug, Default)]
pub(crate) struct Backoff {
    retries: u32,
}

impl Backoff {
    /// Waits before the next attempt. Returns false if there should be none.
    pub async fn wait(&mut self, asked: Option<Duration>) -> bool {
        let delay = asked.unwrap_or_default().max(FIRST_DELAY * (1 << self.retries));
        if self.retries == MAX_RETRIES || delay > MAX_DELAY {
            return false;
        }
        self.retries += 1;
        tokio::time::sleep(delay).await;
        true
    }
}

pub(crate) fn is_transient(status: StatusCode) -> bool {
    matches!(status.as_u16(), 408 | 429 | 500 | 502..=504)
}

/// The header `Retry-After` has a number of seconds or a date.
pub(crate) fn retry_after(reply: &Response) -> Option<Duration> {
    let text = reply.headers().get(header::RETRY_AFTER)?.to_str().ok()?;
    let until_date =
        || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    text.parse().ok().map(Duration::from_secs).or_else(until_date)
}
