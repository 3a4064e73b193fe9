//! The process that runs one Chromium and serves its sandboxes. It is the first process of the
//! browser's jail, so when it ends, for whatever reason, so does the browser.

mod chromium;
mod downloads;
mod endpoint;
mod file_urls;
mod hub;
mod local_storage;
mod proxy;
mod sandbox;
mod seat;
mod socket;
mod state;
mod uploads;
mod watchdog;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use sandboxd_net::channel::Channel;
use tokio::sync::mpsc;

use self::chromium::Chromium;
use self::hub::Hub;
use crate::Settings;
use crate::wire::Verdict;

/// How long clients get to receive the reason for a crash before the process exits.
const FAREWELL: Duration = Duration::from_millis(300);

/// Serves the daemon at the other end of `socket`, until either it or Chromium goes away.
pub async fn serve(socket: OwnedFd) -> Result<()> {
    let daemon = Channel::new(socket)?;
    let (settings, _): (Settings, _) = daemon.receive().await?;
    let ((commands, queue), (downloads, download_events)) =
        (mpsc::unbounded_channel(), mpsc::unbounded_channel());
    let hub = Hub::new(settings, commands, downloads);
    let mut chromium = std::pin::pin!(async { Chromium::start()?.converse(&hub, queue).await });
    let started = tokio::select! {
        Err(error) = &mut chromium => Err(error),
        started = hub.greet() => started,
    };
    let verdict: Verdict = started.map_err(|error| format!("{error:#}"));
    daemon.send(&verdict, &[]).await?;
    if verdict.is_err() {
        return Ok(());
    }

    tokio::spawn(downloads::follow(hub.clone(), download_events));
    let error = tokio::select! {
        Err(error) = chromium => error,
        Err(error) = watchdog::watch(&hub) => error,
        left = take_seats(&hub, &daemon) => return left,
    };
    daemon.shut_down();
    hub.abandon("the browser has crashed");
    tokio::time::sleep(FAREWELL).await;
    Err(error)
}

async fn take_seats(hub: &Arc<Hub>, daemon: &Channel) -> Result<()> {
    for agent in 0.. {
        let (identity, mut fds) = match daemon.receive().await {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => break,
            other => other?,
        };
        if let Some(channel) = fds.pop() {
            tokio::spawn(seat::run(hub.clone(), agent, identity, channel));
        }
    }
    Ok(())
}
