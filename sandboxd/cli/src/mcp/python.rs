//! The `python` tool.

use std::time::Duration;

use anstream::adapter::strip_str;
use anyhow::{Context, Result, anyhow, ensure};
use futures_util::TryStreamExt;
use reqwest::Method;
use rmcp::model::ContentBlock;
use sandboxd_client::{Guest, INTERPRETER_PORT, messages, open};
use serde::Deserialize;
use serde_json::json;
use tokio::time::timeout;
use tokio_util::codec::LinesCodec;

use super::content::{Capture, MAX_IMAGES, NO_OUTPUT, image_of_base64};

const MAX_LINE_BYTES: usize = 32 << 20;
pub const PORT_CLOSED: &str = "the port is not open";

#[derive(Default, Deserialize)]
#[serde(default)]
struct CellEvent {
    r#type: String,
    text: Option<String>,
    png: Option<String>,
    jpeg: Option<String>,
    name: String,
    value: String,
    traceback: String,
}

pub async fn python(guest: &Guest, code: String, limit: Duration) -> Result<Vec<ContentBlock>> {
    let request = guest.request(Method::POST, INTERPRETER_PORT, &["execute"]);
    let reply = open(request.json(&json!({"code": code, "as_default_user": true}))).await.map_err(
        |error| match error.to_string().contains(PORT_CLOSED) {
            true => anyhow!("this sandbox has no Python kernel; run Python in the shell"),
            false => error.into(),
        },
    )?;
    let mut lines = messages(reply, LinesCodec::new_with_max_length(MAX_LINE_BYTES));
    let (mut output, mut images, mut count, mut has_failed) =
        (Capture::default(), vec![], 0, false);
    let gather = async {
        loop {
            let line = lines.try_next().await?.context("the stream ended before the cell did")?;
            let event: CellEvent = serde_json::from_str(&line)?;
            match (&*event.r#type, event.png.or(event.jpeg)) {
                ("stdout" | "stderr", _) => {
                    output.add(strip_str(&event.text.unwrap_or_default()).to_string())
                }
                ("result", None) => output.add(event.text.unwrap_or_default() + "\n"),
                ("result", Some(picture)) => {
                    images.extend((count < MAX_IMAGES).then(|| image_of_base64(&picture)));
                    count += 1;
                }
                ("error", _) => {
                    has_failed = true;
                    output.add(match event.traceback.is_empty() {
                        true => format!("{}: {}", event.name, event.value),
                        false => event.traceback,
                    });
                }
                ("end_of_execution", _) => return anyhow::Ok(()),
                _ => {}
            }
        }
    };
    let Ok(gathered) = timeout(limit, gather).await else {
        let advice = "Variables remain. Give it a longer timeout.";
        return Err(output.error(&format!("[Interrupted after {} s. {advice}]", limit.as_secs())));
    };
    gathered?;
    ensure!(!has_failed, "{}", output.text());
    if count > MAX_IMAGES {
        output.add(format!("[Only {MAX_IMAGES} of {count} images are shown.]"));
    }
    match output.text().trim_end_matches('\n') {
        "" if !images.is_empty() => {}
        words => {
            images.insert(0, ContentBlock::text(if words.is_empty() { NO_OUTPUT } else { words }))
        }
    }
    Ok(images)
}
