//! An HTTP request over a pool of connections.

use hyper::body::{Body, Incoming};
use hyper::{Request, Response};
use hyper_util::client::legacy::connect::{Connect, capture_connection};
use hyper_util::client::legacy::{Client, Error};

/// A server that turns a request down often leaves its body unread, and then hangs up without
/// notice. The next request must not race that, so such a connection is not used again.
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
