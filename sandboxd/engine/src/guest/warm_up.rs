//! Runs a script through envd, by the same path as a user's command, to warm that path.

use anyhow::{Result, ensure};
use bytes::Buf;
use guest_protocol::ENVD_PORT;
use hyper::{Request, header};
use serde_json::{Value, json};

use super::control::quote;
use super::{Control, Link};

pub async fn run_script(link: &Link, token: &str, script: &str) -> Result<()> {
    let message =
        json!({"process": {"cmd": "/bin/bash", "args": ["-l", "-c", script]}, "stdin": false})
            .to_string();
    let frame =
        [&[0], &u32::try_from(message.len())?.to_be_bytes()[..], message.as_bytes()].concat();
    let request = Request::post("/process.Process/Start")
        .header(header::CONTENT_TYPE, "application/connect+json")
        .header("connect-timeout-ms", "600000")
        .header("x-access-token", token);
    let reply = Control::connect_to(link, ENVD_PORT).await?.call(request, frame).await?;

    let (mut frames, mut succeeded) = (&reply[..], false);
    while let (Ok(_flags), Ok(length)) = (frames.try_get_u8(), frames.try_get_u32())
        && let Some(message) = frames.split_off(..length as usize)
    {
        succeeded |= serde_json::from_slice::<Value>(message)?["event"]["end"]["exitCode"] == 0;
    }
    ensure!(succeeded, "`{script}` failed in the guest: {}", quote(&reply));
    Ok(())
}
