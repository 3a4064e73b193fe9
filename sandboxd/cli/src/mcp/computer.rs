//! The `computer` tool. A program of the template `desktop` does its work.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rmcp::model::ContentBlock;
use sandboxd_client::{Event, Guest, Spawn};
use serde::Deserialize;

use super::content::{Capture, image_of_base64};

const TIMEOUT: Duration = Duration::from_secs(300);
const MAX_OUTPUT_BYTES: usize = 8 << 20;
const NOT_FOUND: u8 = 127;

#[derive(Deserialize)]
pub struct Request {
    action: String,
    x: u32,
    y: u32,
    text: String,
    amount: u32,
}

pub async fn computer(guest: &Guest, request: Request) -> Result<ContentBlock> {
    let Request { action, x, y, text, amount } = request;
    ensure!(!action.starts_with('-'), "there is no action '{action}'");
    let mut words =
        ["/bin/sh", "-c", r#"exec sandboxd-computer "$@""#, "sh"].map(String::from).to_vec();
    words.extend([action, x.to_string(), y.to_string(), text, amount.to_string()]);
    let mut process =
        guest.spawn(Spawn { words, timeout: Some(TIMEOUT), ..Spawn::default() }).await?;
    let (mut picture, mut complaint) = (Vec::new(), Capture::default());
    loop {
        match process.next().await? {
            Event::Stdout(bytes) => picture.extend(bytes),
            Event::Stderr(bytes) => complaint.add(bytes),
            Event::End { code: 0, .. } => {
                return Ok(image_of_base64(&String::from_utf8_lossy(&picture)));
            }
            Event::End { code: NOT_FOUND, .. } => bail!("this sandbox has no desktop"),
            Event::End { .. } => bail!("{}", complaint.text().trim_end()),
            Event::TimedOut => bail!("the desktop gave no answer"),
        }
        ensure!(picture.len() <= MAX_OUTPUT_BYTES, "the screenshot is too large");
    }
}
