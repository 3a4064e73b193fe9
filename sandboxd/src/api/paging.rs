//! The pages of a list.

use axum::Json;
use axum::response::{AppendHeaders, IntoResponse, Response};
use base64::Engine as _;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use sandboxd_store::Cursor;
use serde::{Deserialize, Serialize};

use super::ApiError;

const MAX_PAGE: u32 = 100;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Paging {
    limit: Option<u32>,
    next_token: Option<String>,
}

impl Paging {
    /// One more than a page, which tells whether there is another.
    pub fn wanted(&self) -> Result<u32, ApiError> {
        match self.limit.unwrap_or(MAX_PAGE) {
            limit @ 1..=MAX_PAGE => Ok(limit + 1),
            _ => Err(ApiError::bad_request(format!("limit must be from 1 to {MAX_PAGE}"))),
        }
    }

    pub fn after(&self) -> Result<Option<Cursor>, ApiError> {
        let token = self.next_token.as_deref().filter(|token| !token.is_empty());
        let foreign = || ApiError::bad_request("nextToken is not one that this server gave");
        token.map(|token| decode(token).ok_or_else(foreign)).transpose()
    }

    pub fn reply<T, V: Serialize>(
        &self,
        found: &[T],
        cursor: fn(&T) -> Cursor,
        view: impl Fn(&T) -> V,
    ) -> Response {
        self.reply_within(found, cursor, |page| page.iter().map(&view).collect::<Vec<_>>())
    }

    /// For a page that is part of something else.
    pub fn reply_within<T, V: Serialize>(
        &self,
        found: &[T],
        cursor: fn(&T) -> Cursor,
        view: impl Fn(&[T]) -> V,
    ) -> Response {
        let (page, more) = found.split_at(found.len().min(self.limit.unwrap_or(MAX_PAGE) as usize));
        let next = page
            .last()
            .filter(|_| !more.is_empty())
            .map(|last| ("x-next-token", encode(&cursor(last))));
        (AppendHeaders(next), Json(view(page))).into_response()
    }
}

fn encode(last: &Cursor) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(format!("{} {}", last.started_at, last.id))
}

fn decode(token: &str) -> Option<Cursor> {
    let text = String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(token).ok()?).ok()?;
    let (time, id) = text.split_once(' ')?;
    Some(Cursor { started_at: time.parse().ok()?, id: id.to_owned() })
}
