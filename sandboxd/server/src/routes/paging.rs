//! Cuts a list into pages.

use base64::Engine as _;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use sandboxd_api::Paging;
use sandboxd_store::Cursor;

use crate::error::ApiError;
use crate::reply::{Page, Result};

const MAX_PAGE: u32 = 100;

/// The page that a request asks for.
pub struct Window {
    /// The last item of the page before.
    pub after: Option<Cursor>,
    pub limit: u32,
}

impl Window {
    pub fn of(paging: Paging) -> Result<Self> {
        let foreign = || ApiError::bad_request("nextToken is not one that this server gave");
        let token = paging.next_token.filter(|token| !token.is_empty());
        let after = token.map(|token| decode(&token).ok_or_else(foreign)).transpose()?;
        match paging.limit.unwrap_or(MAX_PAGE) {
            limit @ 1..=MAX_PAGE => Ok(Self { after, limit }),
            _ => Err(ApiError::bad_request(format!("limit must be from 1 to {MAX_PAGE}"))),
        }
    }

    /// How many items to fetch. One more than a page tells whether there is another page.
    pub fn wanted(&self) -> u32 {
        self.limit + 1
    }

    pub fn page<T, V>(
        &self,
        found: &[T],
        cursor: fn(&T) -> Cursor,
        view: impl Fn(&T) -> V,
    ) -> Page<Vec<V>> {
        let (page, more) = found.split_at(found.len().min(self.limit as usize));
        let last = page.last().filter(|_| !more.is_empty());
        Page {
            body: page.iter().map(view).collect(),
            next_token: last.map(|it| encode(&cursor(it))),
        }
    }
}

pub fn encode(last: &Cursor) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(format!("{} {}", last.started_at, last.id))
}

fn decode(token: &str) -> Option<Cursor> {
    let text = String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(token).ok()?).ok()?;
    let (time, id) = text.split_once(' ')?;
    Some(Cursor { started_at: time.parse().ok()?, id: id.to_owned() })
}
