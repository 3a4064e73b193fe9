//! Finds the template that a name refers to, and changes what names refer to.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use guest_image::Stock;
use sandboxd_artifacts::{DEFAULT_TAG, LoadedTemplate, Name, Need, parse_tags};
use sandboxd_common::{Error, Result};
use sandboxd_store::{BuildRecord, SnapshotFilter, TeamId};

use crate::Templates;
use crate::load::Loaded;
use crate::variants::{OWN_SIZE, Variant};

impl Templates {
    /// Loads a template in its own size. Returns none if the name is neither a stock template's nor
    /// that of one of the team's builds.
    pub async fn find(
        self: &Arc<Self>,
        team: &TeamId,
        name: &Name,
    ) -> Result<Option<Arc<LoadedTemplate>>> {
        let stock = Stock::named(&name.name).filter(|_| name.tag() == DEFAULT_TAG);
        if let Some(stock) = stock.filter(|stock| stock.is_name_reserved) {
            return self.stock(stock).await.map(Some);
        }
        let find = async || -> Result<_> {
            let build = self.store.tagged_build(team, &name.name, name.tag()).await?;
            Ok(build.and_then(|build| build.folder))
        };
        let mut found = find().await?;
        while let Some(folder) = &found {
            match self.load_build(team, folder).await {
                Ok(loaded) => return Ok(Some(loaded)),
                // The tag may have passed to another build just now.
                Err(error) => match find().await? {
                    now if now == found => return Err(error),
                    now => found = now,
                },
            }
        }
        let Some(stock) = stock else { return Ok(None) };
        let snapshots = SnapshotFilter { name: Some(name.name.clone()), ..Default::default() };
        let has_own = self.store.user_template(team, &name.name).await?.is_some()
            || !self.store.snapshots(team, &snapshots, 1).await?.is_empty();
        if has_own { Ok(None) } else { self.stock(stock).await.map(Some) }
    }

    async fn load_build(self: &Arc<Self>, team: &TeamId, folder: &str) -> Loaded {
        let all = &self.artifacts.local.loaded;
        if let Some(loaded) = all.get(folder).or_else(|| all.get(&format!("{folder}{OWN_SIZE}"))) {
            return Ok(loaded);
        }
        let template = self.artifacts.replication.open_template(folder, Need::Readable).await?;
        if !self.launcher.can_clone(&template.manifest) {
            let own =
                Variant { shape: template.manifest.shape, datasets: Vec::new(), image_mib: None };
            return self.variant(team, folder, template, own).await;
        }
        self.load(folder, async { Ok(template) }).await
    }

    /// Counts a sandbox that was created from a user's template, in the background.
    pub fn count_spawn(&self, team: TeamId, name: Name) {
        if Stock::reserved(&name.name).is_some() {
            return;
        }
        let (store, spawns, key) = (self.store.clone(), self.spawns.clone(), (team, name.name));
        match self.spawns.lock().entry(key.clone()) {
            Entry::Occupied(mut waiting) => return *waiting.get_mut() += 1,
            Entry::Vacant(free) => drop(free.insert(0)),
        }
        // All nodes write the same row, so each has one write under way.
        self.tasks.spawn(async move {
            let mut count = 1;
            while count > 0 {
                // It is only a statistic, so a failure doesn't matter.
                let _ = store.note_spawns(&key.0, &key.1, count).await;
                let mut spawns = spawns.lock();
                count = spawns.remove(&key).unwrap_or(0);
                spawns.extend((count > 0).then(|| (key.clone(), 0)));
            }
        });
    }

    /// Deletes the name of a template or of a snapshot. A name with no tag stands for all its tags.
    /// Sandboxes that were started from it go on.
    pub async fn delete_name(&self, team: &TeamId, name: &Name) -> Result<()> {
        name.check_unreserved()?;
        let was_template = match &name.tag {
            Some(tag) => self.store.remove_tag(team, &name.name, tag).await?,
            None => self.store.delete_user_template(team, &name.name).await?,
        };
        let was_snapshot =
            self.store.unname_snapshots(team, &name.name, name.tag.as_deref()).await?;
        self.artifacts.release_snapshots_of(team);
        (was_template || was_snapshot).then_some(()).ok_or_else(|| name.missing())
    }

    /// Gives the build that `target` names these tags too.
    pub async fn add_tags(
        &self,
        team: &TeamId,
        target: &Name,
        tags: &[String],
    ) -> Result<(BuildRecord, Vec<String>)> {
        target.check_unreserved()?;
        let tags = parse_tags(tags)?;
        self.check_name_quota(team, tags.len()).await?;
        let build = self.store.tagged_build(team, &target.name, target.tag()).await?;
        let build = build.ok_or_else(|| target.missing())?;
        let is_there = self.store.add_tags(&build.id, &tags).await?;
        self.artifacts.released.notify_one();
        is_there.then_some((build, tags)).ok_or_else(|| target.missing())
    }

    pub async fn remove_tags(&self, team: &TeamId, name: &Name, tags: &[String]) -> Result<()> {
        name.check_unreserved()?;
        self.store.user_template(team, &name.name).await?.ok_or_else(|| name.missing())?;
        for tag in parse_tags(tags)? {
            self.store.remove_tag(team, &name.name, &tag).await?;
        }
        self.artifacts.released.notify_one();
        Ok(())
    }

    /// Fails unless the team may have `more` further templates and tags.
    pub async fn check_name_quota(&self, team: &TeamId, more: usize) -> Result<()> {
        let most = self.settings.names_per_team;
        if self.store.count_names(team).await? as usize + more > most as usize {
            return Err(Error::OverQuota(format!(
                "a team has at most {most} templates and tags (builds.names_per_team); delete some"
            )));
        }
        Ok(())
    }
}
