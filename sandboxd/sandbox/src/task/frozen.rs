//! A container whose processes can't be saved when its timeout pauses it. They stay frozen in its
//! slot, and keep their memory, until it resumes. If they are lost after all, it has its disk.

use anyhow::Context;
use sandboxd_artifacts::OpenSnapshot;
use sandboxd_common::{Error, Result};
use sandboxd_store::{Cause, Keep};

use super::Task;
use crate::driver::{AfterSave, Save, Vm};

#[derive(Debug)]
pub struct Frozen {
    pub vm: Box<dyn Vm>,
    /// Its files as they are, for those who read them. A daemon that has adopted it has none yet.
    pub disk: Option<OpenSnapshot>,
}

impl Task {
    pub(super) async fn freeze(&mut self, why: &str) -> Result<()> {
        self.withdraw_guest();
        let freeze = async {
            let (mut record, vm) = (self.draft(), self.vm.as_mut().context("it has no VM")?);
            let saving = vm.save(&record, Save::CrashConsistent, AfterSave::StayPaused);
            let disk = self.kills.unless_killed(saving).await?;
            let why = why.trim_end_matches("; only the disk can be saved");
            let fault = format!("its processes are frozen in memory; {why}");
            record.mark_paused(Cause::Owner, Keep::Disk, Some(fault));
            record.paused.iter_mut().for_each(|it| (it.is_unsaved, it.is_frozen) = (true, true));
            self.commit(record, "recording the pause").await.map(|()| disk)
        };
        match freeze.await {
            Ok(disk) => {
                self.frozen = self.vm.take().map(|vm| Frozen { vm, disk: Some(disk) });
                tracing::warn!("paused with its processes frozen, because {why}");
                Ok(())
            }
            Err(error) => {
                self.unpause().await;
                self.publish_guest();
                Err(error)
            }
        }
    }

    pub(super) async fn thaw(&mut self, timeout_seconds: u32) -> Result<()> {
        let mut record = self.draft();
        (record.end_at, record.paused) = (self.services.admission.deadline(timeout_seconds)?, None);
        self.commit(record, "saving the change").await?;
        (self.vm, self.reader) = (self.frozen.take().map(|frozen| frozen.vm), None);
        self.unpause().await;
        self.publish_guest();
        Ok(())
    }

    /// Whether its row and its slot have yet to be made to agree, as after a daemon's start.
    pub(super) fn must_settle_frozen(&self) -> bool {
        self.sandbox.record().is_frozen() && self.frozen.as_ref().is_none_or(|it| it.disk.is_none())
    }

    pub(super) async fn settle_frozen(&mut self) {
        let record = self.sandbox.record();
        let mut why = "the host or the node that had them went down".into();
        if let Some(Frozen { vm, disk }) = &mut self.frozen {
            let saving = vm.save(&record, Save::CrashConsistent, AfterSave::StayPaused);
            match self.kills.unless_killed(saving).await {
                Ok(saved) => return *disk = Some(saved),
                Err(error) => why = error.to_string(),
            }
        }
        self.give_up_frozen(&why).await;
    }

    /// Ends its processes, and leaves it like a sandbox whose VM has been lost.
    pub(super) async fn give_up_frozen(&mut self, why: &str) {
        let mut record = self.draft();
        if let Some(paused) = &mut record.paused {
            (paused.cause, paused.is_frozen) = (Cause::Crash, false);
            paused.fault = Some(format!("its frozen processes were lost, because {why}"));
        }
        if let Err(error) = self.commit(record.clone(), "recording the loss of its processes").await
        {
            tracing::error!("{error}");
            self.is_row_unsure = true;
            self.publish(record);
        }
        (self.vm, self.reservation) = (self.frozen.take().map(|frozen| frozen.vm), None);
        self.stop_vm().await;
    }

    pub(super) fn refuse_while_frozen(&self, what: &str) -> Result<()> {
        match &self.frozen {
            Some(_) => Err(Error::Conflict(format!(
                "sandbox {} has frozen processes, so {what}; connect to it first",
                self.sandbox.record().id
            ))),
            None => Ok(()),
        }
    }
}
