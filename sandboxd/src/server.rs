//! The one port: each request goes to a sandbox or to the API.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use sandboxd_engine::Engine;
use tokio::net::TcpListener;
use tower::ServiceExt;

use crate::drain::{drain, share};
use crate::{api, proxy};

/// What one connection may buffer each way. It also bounds a request's head.
const BUFFER_BYTES: usize = 256 << 10;
/// How long a connection may wait for a request's head. Clients drop idle connections sooner, so
/// none sends a request just as we hang up.
const IDLE_TIMEOUT: Duration = Duration::from_secs(620);

/// What every handler has.
#[derive(Debug)]
pub struct App {
    pub engine: Arc<Engine>,
    pub domain: String,
}

pub async fn serve(listener: TcpListener, app: Arc<App>) -> Infallible {
    let api = api::router(app.clone());
    loop {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                tracing::warn!("accepting a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let (app, api) = (app.clone(), api.clone());
        let service = hyper::service::service_fn(move |request| {
            dispatch(app.clone(), api.clone(), request.map(Body::new))
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_TIMEOUT)
            .max_buf_size(BUFFER_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        tokio::spawn(connection.with_upgrades());
    }
}

async fn dispatch(app: Arc<App>, api: Router, request: Request) -> Result<Response, Infallible> {
    match proxy::Target::of(&app, &request) {
        Ok(None) => {
            let (parts, body) = request.into_parts();
            let [body, rest] = share(body);
            let response = api.oneshot(Request::from_parts(parts, body)).await;
            drain(rest).await;
            response
        }
        Ok(Some(target)) => Ok(proxy::forward(&app, target, request).await),
        Err(error) => Ok(proxy::refuse(request, error).await.into_response()),
    }
}
