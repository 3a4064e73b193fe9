//! Runs a script through envd, by the same path as a user's command, to warm that path.

use anyhow::{Result, ensure};
use guest_protocol::{ENVD_PORT, frame};
use hyper::{Request, header};
use serde_json::{Value, json};

use super::control::quote;
use super::{Control, Link};

pub async fn run_script(link: &Link, token: &str, script: &str) -> Result<()> {
    let message =
        json!({"process": {"cmd": "/bin/bash", "args": ["-l", "-c", script]}, "stdin": false})
            .to_string();
    let body = frame::encode(frame::MESSAGE, message.as_bytes());
    let request = Request::post("/process.Process/Start")
        .header(header::CONTENT_TYPE, frame::CONTENT_TYPE)
        .header("connect-timeout-ms", "600000")
        .header("x-access-token", token);
    let reply = Control::connect_to(link, ENVD_PORT).await?.call(request, body).await?;

    let (mut frames, mut succeeded) = (&reply[..], false);
    while let Some((_, length)) = frame::header(frames)
        && let Some(whole) = frames.split_off(..frame::HEADER_BYTES + length)
    {
        let message = &whole[frame::HEADER_BYTES..];
        succeeded |= serde_json::from_slice::<Value>(message)?["event"]["end"]["exitCode"] == 0;
    }
    ensure!(succeeded, "`{script}` failed in the guest: {}", quote(&reply));
    Ok(())
}
