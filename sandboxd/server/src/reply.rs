//! What handlers return. The type says which status and body an answer has, so that the OpenAPI
//! file can be derived from a handler's signature.

use std::marker::PhantomData;

use axum::Json;
use axum::body::Body;
use axum::http::{StatusCode, header};
use axum::response::{AppendHeaders, IntoResponse, Response};
use sandboxd_api::{Connection, NEXT_TOKEN_HEADER};
use serde::Serialize;

use crate::error::ApiError;

pub type Result<T> = std::result::Result<T, ApiError>;

/// An answer with no body.
pub struct Empty<const STATUS: u16>;
pub type NoContent = Empty<204>;

/// A JSON answer whose status is not 200.
pub struct JsonWith<const STATUS: u16, T>(pub T);
pub type Created<T> = JsonWith<201, T>;

/// A JSON answer that holds one page of a list.
pub struct Page<T> {
    pub body: T,
    pub next_token: Option<String>,
}

/// Its status is 201 if the sandbox had to be resumed, and otherwise 200.
pub struct Connected {
    pub connection: Connection,
    pub has_resumed: bool,
}

/// A table, as CSV with a header.
pub struct Csv(pub Vec<u8>);

/// A file's content.
pub struct Download {
    pub bytes: u64,
    pub body: Body,
}

/// An answer that was made elsewhere, and that has the same form as a `T`.
pub struct Relayed<T>(pub Response, pub PhantomData<T>);

fn status(code: u16) -> StatusCode {
    StatusCode::from_u16(code).expect("handlers name valid ones")
}

impl<const STATUS: u16> IntoResponse for Empty<STATUS> {
    fn into_response(self) -> Response {
        status(STATUS).into_response()
    }
}

impl<const STATUS: u16, T: Serialize> IntoResponse for JsonWith<STATUS, T> {
    fn into_response(self) -> Response {
        (status(STATUS), Json(self.0)).into_response()
    }
}

impl<T> Page<T> {
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Page<U> {
        Page { body: change(self.body), next_token: self.next_token }
    }
}

impl<T: Serialize> IntoResponse for Page<T> {
    fn into_response(self) -> Response {
        let next = self.next_token.map(|token| (NEXT_TOKEN_HEADER, token));
        (AppendHeaders(next), Json(self.body)).into_response()
    }
}

impl IntoResponse for Connected {
    fn into_response(self) -> Response {
        let status = if self.has_resumed { StatusCode::CREATED } else { StatusCode::OK };
        (status, Json(self.connection)).into_response()
    }
}

impl<T> IntoResponse for Relayed<T> {
    fn into_response(self) -> Response {
        self.0
    }
}

impl IntoResponse for Csv {
    fn into_response(self) -> Response {
        ([(header::CONTENT_TYPE, "text/csv; charset=utf-8")], self.0).into_response()
    }
}

impl IntoResponse for Download {
    fn into_response(self) -> Response {
        // The dashboard has the same origin, so a browser must never show a guest's file as a page.
        let headers = [
            (header::CONTENT_TYPE, "application/octet-stream".into()),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff".into()),
            (header::CONTENT_LENGTH, self.bytes.to_string()),
        ];
        (headers, self.body).into_response()
    }
}
