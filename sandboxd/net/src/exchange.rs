//! An HTTP request over a pool of connections.

use hyper::body::{Body, Incoming};
use hyper::{Request, Response};
use hyper_util::client::legacy::connect::{Connect, capture_connection};
use hyper_util::client::legacy::{Client, Error};

/// Sends a request, and retires its connection if the request had a body and was rejected. A server
/// that rejects a request often leaves the body unread and then closes the connection without
/// notice, and the next request would race with that close.
pub async fn exchange<C, B>(
    client: &Client<C, B>,
    mut request: Request<B>,
) -> Result<Response<Incoming>, Error>
where
    C: Connect + Clone + Send + Sync + 'static,
    B: Body<Data: Send, Error: Into<Box<dyn std::error::Error + Send + Sync>>>
        + Send
        + Unpin
        + 'static,
{
    let has_body = !request.body().is_end_stream();
    let connection = capture_connection(&mut request);
    let response = client.request(request).await?;
    if has_body
        && !response.status().is_success()
        && let Some(connection) = &*connection.connection_metadata()
    {
        connection.poison();
    }
    Ok(response)
}
