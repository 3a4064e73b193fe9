//! The process that runs one Chromium and serves its sandboxes. It is the first process of the
//! browser's jail, so when it ends, for whatever reason, so does the browser.

mod chromium;
mod dispatcher;
mod downloads;
mod endpoint;
mod interception;
mod local_storage;
mod page_session;
mod proxy;
mod reclaim;
mod sandbox;
mod session;
mod socket;
mod state;
mod tab_state;
mod tool;
mod uploads;
mod watchdog;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use sandboxd_net::channel::Channel;
use serde_json::json;
use tokio::sync::mpsc;

use self::chromium::Chromium;
use self::dispatcher::Dispatcher;
use crate::router::ROOT;
use crate::wire::{Reply, Start};

/// How long clients get to receive the reason for a crash before the process exits.
const EXIT_DELAY: Duration = Duration::from_millis(300);

/// Serves the daemon at the other end of `socket`, until either it or Chromium goes away.
pub async fn serve(socket: OwnedFd) -> Result<()> {
    let daemon = Channel::new(socket)?;
    let (Start { settings, warms_up }, _) = daemon.receive().await?;
    let ((commands, queue), (downloads, download_events)) =
        (mpsc::unbounded_channel(), mpsc::unbounded_channel());
    let dispatcher = Dispatcher::new(settings, commands, downloads);
    let mut chromium = std::pin::pin!(async { Chromium::start()?.run(&dispatcher, queue).await });
    let initialize = async {
        dispatcher.initialize().await?;
        if warms_up { warm_up(&dispatcher).await } else { Ok(()) }
    };
    let started = tokio::select! {
        Err(error) = &mut chromium => Err(error),
        started = initialize => started,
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

/// Loads and draws a page in a context that belongs to nobody, and disposes of that.
async fn warm_up(dispatcher: &Arc<Dispatcher>) -> Result<()> {
    let context = dispatcher.call(ROOT, "Target.createBrowserContext", json!({})).await?;
    let id: String = context.need("browserContextId")?;
    let tab = json!({"url": "about:blank", "browserContextId": id});
    let page: String = dispatcher.get(ROOT, "Target.createTarget", tab, "targetId").await?;
    let session = dispatcher.attach_to(dispatcher.service_session(), &page).await?;
    // The first fails, since the jail has no network, but it starts Chromium's network service.
    for url in ["http://127.0.0.1:2000/", "data:text/html,<h1>a</h1><input><script>1</script>"] {
        dispatcher.call(&session, "Page.navigate", json!({"url": url})).await?;
    }
    let drawn = json!({"expression": "new Promise(requestAnimationFrame)", "awaitPromise": true});
    dispatcher.call(&session, "Runtime.evaluate", drawn).await?;
    dispatcher.call(ROOT, "Target.disposeBrowserContext", context).await.map(drop)
}

async fn accept_sessions(dispatcher: &Arc<Dispatcher>, daemon: &Channel) -> Result<()> {
    for agent in 0.. {
        let (opening, mut fds) = match daemon.receive().await {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => break,
            other => other?,
        };
        if let Some(channel) = fds.pop() {
            tokio::spawn(session::run(dispatcher.clone(), agent, opening, channel));
        }
    }
    Ok(())
}
