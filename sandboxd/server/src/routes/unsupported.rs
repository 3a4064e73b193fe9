//! Refuses, by name, the routes that E2B has and sandboxd doesn't.

use axum::http::{Method, StatusCode, Uri};

use crate::error::ApiError;

/// The first or last part of a path, and the feature that it belongs to.
const FEATURES: &[(&str, &str)] = &[
    ("access-tokens", "access tokens"),
    ("admin", "E2B's admin routes"),
    ("nodes", "managing nodes over HTTP (use `sandboxd node`)"),
    ("stats", "a webhook's statistics (use its deliveries)"),
    ("templates", "this route for templates"),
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
