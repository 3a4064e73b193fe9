//! The process that runs one Chromium and serves its sandboxes. It is the first process of the
//! browser's jail, so when it ends, for whatever reason, so does the browser.

mod chromium;
mod dispatcher;
mod downloads;
mod endpoint;
mod file_urls;
mod local_storage;
mod proxy;
mod sandbox;
mod session;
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
use self::dispatcher::Dispatcher;
use crate::Settings;
use crate::wire::Reply;

/// How long clients get to receive the reason for a crash before the process exits.
const EXIT_DELAY: Duration = Duration::from_millis(300);

/// Serves the daemon at the other end of `socket`, until either it or Chromium goes away.
pub async fn serve(socket: OwnedFd) -> Result<()> {
    let daemon = Channel::new(socket)?;
    let (settings, _): (Settings, _) = daemon.receive().await?;
    let ((commands, queue), (downloads, download_events)) =
        (mpsc::unbounded_channel(), mpsc::unbounded_channel());
    let dispatcher = Dispatcher::new(settings, commands, downloads);
    let mut chromium = std::pin::pin!(async { Chromium::start()?.run(&dispatcher, queue).await });
    let started = tokio::select! {
        Err(error) = &mut chromium => Err(error),
        started = dispatcher.initialize() => started,
    };
    let reply: Reply = started.map_err(|error| format!("{error:#}"));
    daemon.send(&reply, &[]).await?;
    if reply.is_err() {
        return Ok(());
    }

    tokio::spawn(downloads::follow(dispatcher.clone(), download_events));
    let error = tokio::select! {
        Err(error) = chromium => error,
        Err(error) = watchdog::watch(&dispatcher) => error,
        left = accept_sessions(&dispatcher, &daemon) => return left,
    };
    daemon.shut_down();
    dispatcher.abandon("the browser has crashed");
    tokio::time::sleep(EXIT_DELAY).await;
    Err(error)
}

async fn accept_sessions(dispatcher: &Arc<Dispatcher>, daemon: &Channel) -> Result<()> {
    for agent in 0.. {
        let (identity, mut fds) = match daemon.receive().await {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => break,
            other => other?,
        };
        if let Some(channel) = fds.pop() {
            tokio::spawn(session::run(dispatcher.clone(), agent, identity, channel));
        }
    }
    Ok(())
}
