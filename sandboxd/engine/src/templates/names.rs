//! From a name to the template that serves it, and changes to what names mean.

use std::sync::Arc;

use guest_image::Stock;
use sandboxd_store::{BuildRecord, TeamId};

use super::Served;
use super::variants::OWN_SIZE;
use crate::cluster::Need;
use crate::name::parse_tags;
use crate::{DEFAULT_TAG, Engine, Error, Name};

impl Engine {
    /// In its own size. None if it is no stock template and no build of the team's.
    pub(crate) async fn template(
        self: &Arc<Self>,
        team: &TeamId,
        name: &Name,
    ) -> Result<Option<Arc<Served>>, Error> {
        if let Some(stock) = Stock::named(&name.name).filter(|_| name.tag() == DEFAULT_TAG) {
            return self.stock(stock).await.map(Some);
        }
        let find = async || {
            Ok::<_, Error>(
                self.store
                    .tagged_build(team, &name.name, name.tag())
                    .await?
                    .and_then(|build| build.folder),
            )
        };
        let mut found = find().await?;
        while let Some(folder) = &found {
            match self.built(team, folder).await {
                Ok(served) => return Ok(Some(served)),
                // The tag may have passed to another build just now.
                Err(error) => match find().await? {
                    now if now == found => return Err(error),
                    now => found = now,
                },
            }
        }
        Ok(None)
    }

    async fn built(self: &Arc<Self>, team: &TeamId, folder: &str) -> Result<Arc<Served>, Error> {
        if let Some(served) =
            self.catalog.get(folder).or_else(|| self.catalog.get(&format!("{folder}{OWN_SIZE}")))
        {
            return Ok(served);
        }
        let template = self.open_template(folder, Need::Readable).await?;
        let manifest = &template.manifest;
        if manifest.hypervisor.fits(self.cloner.runtime.hypervisor()).is_err()
            || manifest.memory != self.settings.start.restore
            || manifest.root != self.settings.start.root
        {
            return self.variant(team, folder, template.clone(), manifest.shape).await;
        }
        self.serve(folder, async { Ok(template) }).await
    }

    /// Returns when a create from it will wait for no build.
    pub async fn prepare_template(
        self: &Arc<Self>,
        team: &TeamId,
        name: &Name,
    ) -> Result<(), Error> {
        self.template(team, name).await?.map(drop).ok_or_else(|| name.missing())
    }

    pub(crate) fn count_spawn(&self, team: TeamId, name: Name) {
        if Stock::named(&name.name).is_none() {
            let store = self.store.clone();
            // It is only a statistic.
            self.tasks.spawn(async move { store.note_spawn(&team, &name.name).await.ok() });
        }
    }

    /// A template's or a snapshot's. With no tag, it stands for all. Sandboxes that were started
    /// from it go on.
    pub async fn delete_name(&self, team: &TeamId, name: &Name) -> Result<(), Error> {
        name.check_unreserved()?;
        let was_template = match &name.tag {
            Some(tag) => self.store.remove_tag(team, &name.name, tag).await?,
            None => {
                self.builds.cancel(team, &name.name);
                self.store.delete_user_template(team, &name.name).await?
            }
        };
        let was_snapshot =
            self.store.unname_snapshots(team, &name.name, name.tag.as_deref()).await?;
        self.snapshot_stores.released.notify_one();
        (was_template || was_snapshot).then_some(()).ok_or_else(|| name.missing())
    }

    /// Gives the build that `target` names these tags too.
    pub async fn add_tags(
        &self,
        team: &TeamId,
        target: &Name,
        tags: &[String],
    ) -> Result<(BuildRecord, Vec<String>), Error> {
        target.check_unreserved()?;
        let tags = parse_tags(tags)?;
        self.check_names(team, tags.len()).await?;
        let build = self
            .store
            .tagged_build(team, &target.name, target.tag())
            .await?
            .ok_or_else(|| target.missing())?;
        let is_there = self.store.add_tags(&build.id, &tags).await?;
        self.snapshot_stores.released.notify_one();
        is_there.then_some((build, tags)).ok_or_else(|| target.missing())
    }

    pub async fn remove_tags(
        &self,
        team: &TeamId,
        name: &Name,
        tags: &[String],
    ) -> Result<(), Error> {
        name.check_unreserved()?;
        self.store.user_template(team, &name.name).await?.ok_or_else(|| name.missing())?;
        for tag in parse_tags(tags)? {
            self.store.remove_tag(team, &name.name, &tag).await?;
        }
        self.snapshot_stores.released.notify_one();
        Ok(())
    }

    pub(crate) async fn check_names(&self, team: &TeamId, more: usize) -> Result<(), Error> {
        let most = self.settings.builds.names_per_team;
        if self.store.count_names(team).await? as usize + more > most as usize {
            return Err(Error::OverQuota(format!(
                "a team has at most {most} templates and tags (builds.names_per_team); delete some"
            )));
        }
        Ok(())
    }
}
