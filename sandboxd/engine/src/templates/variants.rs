//! A template in another size, or on another hypervisor: its layers and its recipe, saved again.

use std::sync::Arc;

use futures_util::future::OptionFuture;
use sandboxd_snapshot::{Shape, Template};
use sandboxd_store::TeamId;

use super::Served;
use crate::cluster::Need;
use crate::{Engine, Error};

const LEAST_MEMORY_MIB: u32 = 256;
/// Ends the id of one that stands in for a template whose state doesn't fit. It counts against no
/// limit.
pub(super) const OWN_SIZE: &str = "@own";

/// The id of the template of which `id` is a variant, or else `id` itself.
pub(super) fn root_of(id: &str) -> &str {
    id.split_once('@').map_or(id, |(root, _)| root)
}

impl Engine {
    /// The first create of a size waits for it to be built.
    pub(crate) async fn in_size(
        self: &Arc<Self>,
        team: &TeamId,
        usual: Arc<Served>,
        cpus: Option<u32>,
        memory_mib: Option<u32>,
    ) -> Result<Arc<Served>, Error> {
        let own = usual.template.manifest.shape;
        let shape = self.resized(own, cpus, memory_mib)?;
        if shape == own {
            return Ok(usual);
        }
        self.variant(team, root_of(&usual.id), usual.template.clone(), shape).await
    }

    pub(crate) fn resized(
        &self,
        usual: Shape,
        cpus: Option<u32>,
        memory_mib: Option<u32>,
    ) -> Result<Shape, Error> {
        let limits = &self.settings.limits;
        let shape = Shape {
            cpus: cpus.unwrap_or(usual.cpus),
            memory_mib: memory_mib.unwrap_or(usual.memory_mib),
            ..usual
        };
        let (most_cpus, most_mib) =
            (limits.max_cpus.max(usual.cpus), limits.max_memory_mib.max(usual.memory_mib));
        if !(1..=most_cpus).contains(&shape.cpus) {
            return Err(Error::Invalid(format!(
                "cpuCount must be from 1 to {most_cpus} (limits.max_cpus)"
            )));
        }
        if !(LEAST_MEMORY_MIB..=most_mib).contains(&shape.memory_mib)
            || !shape.memory_mib.is_multiple_of(2)
        {
            return Err(Error::Invalid(format!(
                "memoryMB must be an even number from {LEAST_MEMORY_MIB} to {most_mib} \
                 (limits.max_memory_mib)"
            )));
        }
        Ok(shape)
    }

    pub(super) async fn variant(
        self: &Arc<Self>,
        team: &TeamId,
        root: &str,
        source: Arc<Template>,
        shape: Shape,
    ) -> Result<Arc<Served>, Error> {
        let id = match shape == source.manifest.shape {
            true => format!("{root}{OWN_SIZE}"),
            false => format!("{root}@{}x{}", shape.cpus, shape.memory_mib),
        };
        let (engine, team, row) = (self.clone(), team.clone(), id.clone());
        let load = async move {
            // Nothing is built for a create that would be refused.
            let _reservation = engine.admission.reserve(&team, shape.memory_mib)?;
            let old = source.manifest.clone();
            let manifest = engine.manifest(shape, old.layers.len(), old.defaults, old.recipe);
            let layers =
                async { Ok(engine.open_template(&source.id(), Need::Whole).await?.layer_paths()) };
            let is_built = engine.store.template(&row).await?.is_some();
            let _turn = OptionFuture::from(
                (!is_built).then(|| engine.builds.team_turns.lock(&team, "variant")),
            )
            .await;
            engine.make_room_for(&row).await?;
            Ok(Box::pin(engine.current(&row, &source.id(), manifest, layers)).await?)
        };
        self.serve(&id, load).await
    }

    /// Removes the variant that was asked for longest ago, of those that nothing was started from.
    async fn make_room_for(&self, id: &str) -> Result<(), Error> {
        let mut rows = self.store.captured_templates().await?;
        rows.retain(|row| row.id.contains('@') && !row.id.ends_with(OWN_SIZE));
        if id.ends_with(OWN_SIZE)
            || rows.len() < self.settings.limits.variants
            || rows.iter().any(|row| row.id == id)
        {
            return Ok(());
        }
        let needed = self.store.builds_needed().await?;
        let unused = rows.iter().filter(|row| !needed.contains(&row.build_id));
        let Some(row) = unused
            .min_by_key(|row| self.catalog.peek(&row.id).map(|served| *served.asked_at.lock()))
        else {
            let root = &format!("{}@", root_of(id));
            let built: Vec<_> = rows.iter().filter_map(|row| row.id.strip_prefix(root)).collect();
            return Err(Error::Invalid(format!(
                "this server builds no more sizes (limits.variants); as cpuCount x memoryMB, it \
                 has the default and [{}]",
                built.join(", ")
            )));
        };
        self.store.forget_template(&row.id).await?;
        self.catalog.retire(&row.id);
        self.snapshot_stores.released.notify_one();
        Ok(())
    }
}
