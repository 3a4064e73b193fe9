//! Gives a sandbox other amounts of CPU, memory and disk.

use sandboxd_artifacts::Need;
use sandboxd_common::{Error, Result};
use sandboxd_sandbox::Sandbox;
use sandboxd_snapshot::{Isolation, Shape, Template};
use sandboxd_templates::{Resize, Templates, check_memory};

use crate::Scheduler;

impl Scheduler {
    /// A sandbox that has this size already is left as it is.
    pub async fn resize(
        &self,
        templates: &Templates,
        sandbox: &Sandbox,
        size: Resize,
    ) -> Result<()> {
        let (replication, record) = (&self.services.artifacts.replication, sandbox.record());
        let template = replication.open_template(&record.build_id, Need::Readable).await?;
        match other_shape(templates, &template, size)? {
            Some(shape) => sandbox.resize(shape).await,
            None => Ok(()),
        }
    }
}

/// The shape that a guest of this template must boot in, if `size` changes any of it.
pub(crate) fn other_shape(
    templates: &Templates,
    Template { folder, manifest }: &Template,
    size: Resize,
) -> Result<Option<Shape>> {
    let shape = templates.resized(manifest.shape, size)?;
    manifest.check_resize(shape).map_err(|why| Error::Invalid(why.to_string()))?;
    let is_vm = manifest.hypervisor.isolation() == Isolation::Vm;
    if is_vm && shape.memory_mib < manifest.shape.memory_mib {
        let lengths = manifest.images().flat_map(|name| folder.join(name).metadata());
        check_memory(lengths.map(|file| file.len()).sum(), shape)?;
    }
    Ok(Some(shape).filter(|&it| it != manifest.shape))
}
