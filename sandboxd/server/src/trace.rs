//! Gives each request a span for OpenTelemetry, which continues the caller's trace. Unless the
//! operator exports traces, the span is disabled and costs nothing.

use std::collections::HashMap;

use axum::body::Body;
use axum::http::request::Parts;
use axum::response::Response;
use guest_protocol::ENVD_PORT;
use http_body_util::BodyExt;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::Span;
use tracing::field::Empty;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::proxy::Resolved;
use crate::table::Routes;

const MAX_PATH_BYTES: usize = 64;

/// It names the route and not the path, which may have a token in it.
pub fn span_of(routes: &Routes, parts: &Parts, target: &Resolved) -> Span {
    let span = tracing::debug_span!(
        target: "requests",
        parent: None,
        "request",
        otel.name = Empty,
        otel.kind = "server",
        otel.status_code = Empty,
        http.request.method = parts.method.as_str(),
        http.response.status_code = Empty,
        sandbox.id = Empty,
        team = Empty,
    );
    if span.is_disabled() {
        return span;
    }
    let path = parts.uri.path();
    let (route, id) = match target {
        Ok(Some(it)) if it.port == ENVD_PORT && path.len() <= MAX_PATH_BYTES => {
            (path.into(), &*it.id)
        }
        Ok(Some(it)) => (format!("port {}", it.port), &*it.id),
        _ => {
            let (route, id) = (routes.pattern(path), routes.answered_by(&parts.method, path).1);
            (route.into(), if route.contains("/sandboxes/{id}") { id } else { "" })
        }
    };
    let header = |name: &str| Some((name.into(), parts.headers.get(name)?.to_str().ok()?.into()));
    let headers: HashMap<String, String> =
        ["traceparent", "tracestate"].into_iter().filter_map(header).collect();
    // This fails only once the span has been entered.
    let _ = span.set_parent(TraceContextPropagator::new().extract(&headers));
    span.record("otel.name", format!("{} {route}", parts.method).trim_end());
    span.record("sandbox.id", Some(id).filter(|id| !id.is_empty()));
    span
}

/// The span ends with the answer's body.
pub fn finish(span: Span, response: Response) -> Response {
    if span.is_disabled() {
        return response;
    }
    span.record("http.response.status_code", i64::from(response.status().as_u16()));
    span.record("otel.status_code", response.status().is_server_error().then_some("error"));
    let keep_span = move |error| {
        let _ = &span;
        error
    };
    response.map(|body| Body::new(body.map_err(keep_span)))
}
