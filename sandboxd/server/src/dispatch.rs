//! Answers a request on this node, with either the API or a sandbox's port.

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use tower::ServiceExt;

use crate::app::App;
use crate::body::{SharedBody, drain};
use crate::error::ApiError;
use crate::headers::NODE_HEADER;
use crate::limits::Ticket;
use crate::proxy::{self, Resolved};

pub async fn answer_here(app: &App, api: Router, target: Resolved, request: Request) -> Response {
    match target {
        Ok(None) if app.node.is_none() && request.headers().contains_key(NODE_HEADER) => {
            let error = ApiError::bad_request("Sandboxd-Node names a node, and this is no cluster");
            proxy::refuse(request, error).await.into_response()
        }
        Ok(None) => {
            let (parts, body) = request.into_parts();
            let (ticket, rest) = (Ticket::of(&parts.extensions), SharedBody::new(body));
            let body = Body::new(rest.clone());
            let Ok(response) = api.oneshot(Request::from_parts(parts, body)).await;
            ticket.give_back_room();
            drain(Body::new(rest)).await;
            response
        }
        Ok(Some(target)) => proxy::forward(app, target, request).await,
        Err(error) => proxy::refuse(request, error).await.into_response(),
    }
}
