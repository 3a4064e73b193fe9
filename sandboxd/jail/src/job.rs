//! The pool and the slots that it has handed out send these jobs to the pool's background task.

use std::sync::Arc;

use tokio::sync::oneshot;

use crate::process::Process;
use crate::slot::{Slot, SlotResources};

#[derive(Debug)]
pub(crate) enum Job {
    Clean(Slot, Arc<Process>),
    Remove(SlotResources),
    Refill,
    Close(oneshot::Sender<()>),
}
