//! `GET /files` sends a file to the client.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, header};
use axum::response::{IntoResponse, Response};
use guest_protocol::Access;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use tokio_util::io::ReaderStream;
use tower_http::services::ServeFile;

use super::transfer::authorize_transfer;
use crate::agent::Agent;
use crate::error::{Error, HttpError};
use crate::files::entry::unreadable;

const CHUNK_BYTES: usize = 256 << 10;
const YEAR_10000: i64 = 253_402_300_800;

pub async fn download(
    State(agent): State<Arc<Agent>>,
    request: Request,
) -> Result<Response, HttpError> {
    let (request, _) = request.into_parts();
    let (user, path) = authorize_transfer(&agent, &request, Access::Read).await?;
    let path = user.resolve(&path.unwrap_or_default());
    let failed = |error| unreadable(&path, error);

    let file = tokio::fs::metadata(&path).await.map_err(failed)?;
    if !file.is_file() {
        let what = if file.is_dir() { "a directory" } else { "not a regular file" };
        return Err(Error::invalid(format!("path '{}' is {what}", path.display())).into());
    }
    // The files in /proc and /sys occupy no blocks, and their stated size means nothing.
    let is_generated = file.blocks() == 0 && file.len() <= 4096;
    // `ServeFile` panics on a time that an HTTP date can't express.
    let has_http_date = (0..YEAR_10000).contains(&file.mtime());
    let mut response = if is_generated || !has_http_date {
        let file = tokio::fs::File::open(&path).await.map_err(failed)?;
        Body::from_stream(ReaderStream::new(file)).into_response()
    } else {
        let mut service = ServeFile::new(&path).with_buf_chunk_size(CHUNK_BYTES);
        service
            .try_call(Request::from_parts(request, Body::empty()))
            .await
            .map_err(failed)?
            .into_response()
    };

    let name =
        percent_encode(path.file_name().unwrap_or_default().as_encoded_bytes(), NON_ALPHANUMERIC);
    let disposition = HeaderValue::try_from(format!("inline; filename*=utf-8''{name}"));
    response.headers_mut().extend(disposition.map(|value| (header::CONTENT_DISPOSITION, value)));
    Ok(response)
}
