//! VMs that start at once, do nothing, and can't be saved.

use std::sync::Arc;

use async_trait::async_trait;
use sandboxd_artifacts::OpenSnapshot;
use sandboxd_common::{Error, Result, Stopwatch};
use sandboxd_machine::Guest;
use sandboxd_sandbox::{AfterSave, Driver, Observation, Save, StartSource, Started, StoppedVm, Vm};
use sandboxd_store::{SandboxRecord, SandboxSpec, random_hex};

#[derive(Debug)]
pub struct Fake;

fn unsaved() -> Result<OpenSnapshot> {
    Err(Error::Unsupported("a fake VM can't be saved".into()))
}

#[async_trait]
impl Driver for Fake {
    async fn start(
        &self,
        source: &StartSource,
        record: &mut SandboxRecord,
        _: Option<&str>,
        _: &mut Stopwatch,
    ) -> Result<Started> {
        (record.lease, record.build_id) = (random_hex::<16>(), source.template().id());
        Ok(Started { vm: Box::new(Self), kind: "fake", pid: 0 })
    }

    fn check(&self, _: &SandboxSpec) -> Result<()> {
        Ok(())
    }
}

#[async_trait]
impl Vm for Fake {
    fn guest(&self) -> Option<Arc<Guest>> {
        None
    }

    async fn watch(&mut self, _: &SandboxRecord) -> Observation {
        std::future::pending().await
    }

    async fn save(&mut self, _: &SandboxRecord, _: Save, _: AfterSave) -> Result<OpenSnapshot> {
        unsaved()
    }

    async fn unpause(&mut self) {}

    async fn reconfigure(&mut self, _: &SandboxSpec, _: &SandboxRecord) -> Result<()> {
        Ok(())
    }

    fn is_idle(&mut self) -> bool {
        false
    }

    fn has_shut_down(&self) -> bool {
        false
    }

    fn kill(&self) {}

    async fn stop(self: Box<Self>) -> Box<dyn StoppedVm> {
        self
    }

    fn detach(self: Box<Self>) {}
}

#[async_trait]
impl StoppedVm for Fake {
    fn is_needed_by(&self, _: &SandboxRecord) -> bool {
        false
    }

    async fn save_disk(&self, _: &SandboxRecord) -> Result<OpenSnapshot> {
        unsaved()
    }

    fn discard(self: Box<Self>) {}
}
