//! `POST /files`: one file as the body, or several as a multipart form. Either may be gzipped.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use async_compression::tokio::bufread::GzipDecoder;
use axum::Json;
use axum::body::BodyDataStream;
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderName, header};
use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt, TryStreamExt};
use guest_protocol::Access;
use tokio_util::io::{ReaderStream, StreamReader};

use super::form::Form;
use super::transfer::authorize_transfer;
use crate::agent::Agent;
use crate::error::{Error, HttpError, blocking};
use crate::files::metadata::Labels;
use crate::files::writer::{Writer, Written};
use crate::users::User;

const CHUNK_BYTES: usize = 256 << 10;

pub async fn upload(
    State(agent): State<Arc<Agent>>,
    request: Request,
) -> Result<Json<Vec<Written>>, HttpError> {
    let (request, body) = request.into_parts();
    let mut body = body.into_data_stream();
    let written = receive(&agent, &request, &mut body).await;
    // Clients send the whole body before they read. If we hung up now, they would report a broken
    // connection and never see why the upload failed.
    while let Some(Ok(_)) = body.next().await {}
    Ok(Json(written?))
}

async fn receive(
    agent: &Agent,
    request: &Parts,
    body: &mut BodyDataStream,
) -> Result<Vec<Written>, Error> {
    let (user, path) = authorize_transfer(agent, request, Access::Write).await?;
    let text = |name: HeaderName| request.headers.get(name).and_then(|value| value.to_str().ok());
    let labels = Labels::from_headers(&request.headers)?;
    let body = decode(body, text(header::CONTENT_ENCODING).unwrap_or("identity"))?;
    let content_type = text(header::CONTENT_TYPE).unwrap_or_default();

    if !content_type.to_ascii_lowercase().starts_with("multipart/") {
        let path = path.ok_or_else(|| Error::invalid("a raw upload needs the path parameter"))?;
        return Ok(vec![store(user.resolve(&path), &user, &labels, body).await?]);
    }

    let mut form = Form::new(body, multer::parse_boundary(content_type).map_err(malformed)?);
    let mut written = Vec::new();
    while let Some(part) = form.next_part().await.map_err(malformed)? {
        if part.name() != Some("file") {
            form.content(part).try_for_each(async |_| Ok(())).await.map_err(malformed)?;
            continue;
        }
        let name = match &path {
            Some(_) if !written.is_empty() => {
                return Err(Error::invalid(
                    "the path parameter names one file, but more were sent",
                ));
            }
            Some(path) => path.clone(),
            None => {
                unescape(part.file_name().ok_or_else(|| Error::invalid("a part has no filename"))?)?
            }
        };
        written.push(store(user.resolve(&name), &user, &labels, form.content(part)).await?);
    }
    if written.is_empty() {
        return Err(Error::invalid("the form has no part named 'file'"));
    }
    Ok(written)
}

fn decode<'a>(
    body: &'a mut BodyDataStream,
    encoding: &str,
) -> Result<BoxStream<'a, io::Result<Bytes>>, Error> {
    let body = body.map_err(io::Error::other);
    match encoding.to_ascii_lowercase().as_str() {
        "identity" => Ok(body.boxed()),
        "gzip" => {
            let mut decoder = GzipDecoder::new(StreamReader::new(body));
            decoder.multiple_members(true);
            Ok(ReaderStream::with_capacity(decoder, CHUNK_BYTES).boxed())
        }
        other => {
            Err(Error::invalid(format!("Content-Encoding '{other}' is not supported; use gzip")))
        }
    }
}

async fn store<E: std::fmt::Display>(
    path: PathBuf,
    owner: &User,
    labels: &Labels,
    mut content: impl Stream<Item = Result<Bytes, E>> + Unpin,
) -> Result<Written, Error> {
    let (owner, labels) = (owner.clone(), labels.clone());
    let mut held = blocking(move || Writer::open(path, owner).map(Held::new)).await?;
    let mut batch = Vec::new();
    while let Some(chunk) = content.next().await {
        match chunk.map_err(malformed) {
            Ok(chunk) => batch.extend_from_slice(&chunk),
            Err(error) => return held.end(|_| Err(error)).await,
        }
        if batch.len() >= CHUNK_BYTES {
            let append =
                move |mut it: Writer| it.append(&batch[..]).map(|()| (Held::new(it), batch));
            (held, batch) = held.end(append).await?;
            batch.clear();
        }
    }
    held.end(move |mut it| it.append(&batch[..]).and_then(|()| it.finish(&labels))).await
}

/// Keeps a writer off the runtime's thread, since even dropping one may wait for a volume.
struct Held(Option<Writer>);

impl Held {
    fn new(writer: Writer) -> Self {
        Self(Some(writer))
    }

    async fn end<T: Send + 'static>(
        mut self,
        work: impl FnOnce(Writer) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        blocking(move || work(self.0.take().expect("only this takes it"))).await
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if let Some(writer) = self.0.take() {
            tokio::task::spawn_blocking(move || drop(writer));
        }
    }
}

/// A form sends a quote as `%22`, and also sends `%22` as it is. So such a name could mean two files.
fn unescape(name: &str) -> Result<String, Error> {
    if let Some(escape) = ["%22", "%0A", "%0D"].iter().find(|escape| name.contains(**escape)) {
        return Err(Error::invalid(format!(
            "in a form, '{escape}' in the name '{name}' may stand for itself, a quote or a line \
             break; write this file by itself, or with use_octet_stream"
        )));
    }
    Ok(name.replace("\\\\", "\\"))
}

fn malformed(error: impl std::fmt::Display) -> Error {
    Error::invalid(format!("the upload is malformed or incomplete: {error}"))
}
