//! Refuses, by name, the routes and options that E2B has and sandboxd doesn't.

use std::collections::BTreeMap;

use axum::http::{Method, StatusCode, Uri};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::ApiError;

/// The first or last part of a path, and the feature that it belongs to.
const FEATURES: &[(&str, &str)] = &[
    ("access-tokens", "access tokens"),
    ("admin", "E2B's admin routes"),
    ("api-keys", "managing keys over HTTP (use `sandboxd key`)"),
    ("nodes", "managing nodes over HTTP (use `sandboxd node`)"),
    ("secrets", "secrets"),
    ("teams", "E2B's team routes"),
    ("templates", "this route for templates"),
    ("volumecontent", "volumes"),
    ("volumes", "volumes"),
];

pub async fn no_route(method: Method, uri: Uri) -> ApiError {
    let route = format!("{method} {}", uri.path());
    match uri.path().split('/').find_map(|part| FEATURES.iter().find(|feature| feature.0 == part)) {
        Some((_, feature)) => ApiError::unsupported(&format!("{feature} ({route})")),
        None => ApiError::new(StatusCode::NOT_FOUND, format!("there is no route {route}")),
    }
}

pub async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
}

/// The fields of a body that we have no use for. Clients send many of them unasked, with values
/// that ask for nothing. Any other value is refused, so that no option is ever ignored.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Others(BTreeMap<String, Value>);

impl Others {
    pub fn refuse_any_in_use(&self, prefix: &str) -> Result<(), ApiError> {
        match self.0.iter().find(|(_, value)| asks_for_something(value)) {
            Some((name, _)) => Err(ApiError::unsupported(&format!("the option {prefix}{name}"))),
            None => Ok(()),
        }
    }
}

fn asks_for_something(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => {
            fields.values().any(|field| field.is_object() || asks_for_something(field))
        }
        Value::Bool(true) | Value::Number(_) | Value::String(_) => true,
    }
}
