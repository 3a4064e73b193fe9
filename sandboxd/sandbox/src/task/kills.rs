//! Kills have a queue of their own, and cut into a step that waits for a save or a start.
//!
//! A step marks those waits with [`Kills::unless_killed`], and writes no row during one. So the row
//! is never written by a kill and by the step at once. The step is dropped only once the kill has
//! been recorded, and goes on if the database refuses that.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Context;
use futures_util::future::maybe_done;
use sandboxd_common::Result;
use sandboxd_store::Store;
use tokio::sync::mpsc;

use crate::handle::{Asked, Reply, Sandbox};

pub const REASON: &str = "it was killed";

pub struct Kills {
    pub queue: mpsc::Receiver<Asked<Reply>>,
    store: Store,
    sandbox: Arc<Sandbox>,
    /// Tells the task's loop to drop the step that is under way.
    cut_in: mpsc::Sender<Kill>,
}

/// A kill that the row has, or may have, so that the sandbox must end.
pub struct Kill {
    pub reply: Reply,
    pub by: Option<sandboxd_store::Actor>,
    pub recorded: Result<()>,
}

impl Kills {
    /// Also returns the receiver of the kills that cut in.
    pub fn new(
        queue: mpsc::Receiver<Asked<Reply>>,
        store: Store,
        sandbox: Arc<Sandbox>,
    ) -> (Self, mpsc::Receiver<Kill>) {
        let (cut_in, receiver) = mpsc::channel(1);
        (Self { queue, store, sandbox, cut_in }, receiver)
    }

    /// A kill that can't be committed changes nothing, unless the write may have been made.
    pub async fn record(&self, (reply, by): Asked<Reply>) -> Option<Kill> {
        let recorded = self.store.end_sandbox_urgently(&self.sandbox.record(), REASON).await;
        let is_refused = recorded.as_ref().is_err_and(|error| !error.is_unavailable());
        let recorded = recorded.context("recording the kill").map_err(Into::into);
        if is_refused {
            drop(reply.send(recorded));
            return None;
        }
        self.sandbox.is_killed.store(true, Ordering::SeqCst);
        Some(Kill { reply, by, recorded })
    }

    /// Runs `work`, which must be safe to drop if its VM is then killed. After a kill, this never
    /// returns.
    pub async fn unless_killed<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(maybe_done(work));
        loop {
            let reply = tokio::select! {
                biased;
                Some(reply) = self.queue.recv() => reply,
                () = &mut work => return work.take_output().expect("it is done"),
            };
            // The work goes on meanwhile, since it may hold a connection to the database.
            let go_on = async {
                work.as_mut().await;
                pending().await
            };
            let kill = tokio::select! {
                biased;
                kill = self.record(reply) => kill,
                never = go_on => never,
            };
            if let Some(kill) = kill {
                drop(self.cut_in.send(kill).await);
                return pending().await;
            }
        }
    }
}
