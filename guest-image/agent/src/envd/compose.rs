//! `POST /files/compose`: joins the parts of an upload into one file, and removes them.

use std::fs::{self, File};
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::extract::rejection::JsonRejection;
use axum::http::HeaderMap;
use serde::Deserialize;

use super::auth::authorize;
use crate::agent::Agent;
use crate::error::{Error, HttpError, blocking};
use crate::files::entry::unreadable;
use crate::files::metadata::Labels;
use crate::files::writer::{Writer, Written};
use crate::users::User;

#[derive(Deserialize)]
pub struct Compose {
    source_paths: Vec<String>,
    destination: String,
    username: Option<String>,
}

pub async fn compose(
    State(agent): State<Arc<Agent>>,
    headers: HeaderMap,
    request: Result<Json<Compose>, JsonRejection>,
) -> Result<Json<Written>, HttpError> {
    let identity = authorize(&agent, &headers)?;
    let Json(request) = request.map_err(|error| Error::invalid(error.body_text()))?;
    let written = blocking(move || {
        let user = User::find(request.username.as_deref(), &identity)?;
        let destination = user.resolve(&request.destination);
        let sources: Vec<_> = request.source_paths.iter().map(|path| user.resolve(path)).collect();
        if sources.is_empty() || sources.contains(&destination) {
            return Err(Error::invalid("source_paths must name files other than the destination"));
        }
        let mut writer = Writer::open(destination, user)?;
        for source in &sources {
            let failed = |error| unreadable(source, error);
            if !fs::metadata(source).map_err(failed)?.is_file() {
                return Err(Error::invalid(format!(
                    "path '{}' is not a regular file",
                    source.display()
                )));
            }
            writer.append(File::open(source).map_err(failed)?)?;
        }
        let written = writer.finish(&Labels::default())?;
        for source in &sources {
            // A source may be named twice.
            let _ = fs::remove_file(source);
        }
        Ok(written)
    });
    Ok(Json(written.await?))
}
