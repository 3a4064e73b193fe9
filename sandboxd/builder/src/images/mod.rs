//! Images that sandboxes start from with no build.

mod login;
mod name;
mod pull;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, anyhow};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use guest_image::STOCK;
use parking_lot::Mutex;
use sandboxd_artifacts::LoadedTemplate;
use sandboxd_common::{Error, Result, Tasks, catch_panic, seconds};
use sandboxd_oci::{Credentials, Image, NotFound};
use sandboxd_store::TeamId;
use sandboxd_templates::{Dataset, ImageFiles, Resize};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use self::name::{Form, form_of, resembles};
pub(crate) use self::pull::{LayerSource, Progress, Pull, defaults_of};
use crate::cache::Scratch;
use crate::tools::BuildTools;

/// For so long, creates take a tag to mean what it last did.
const TAG_LIFETIME: Duration = Duration::from_secs(60);
const MAX_TAGS: usize = 1024;
/// Larger descriptions are read from the cache each time.
const MAX_REMEMBERED_BYTES: usize = 64 << 10;
const MAX_PULLS_PER_TEAM: usize = 256;
const MAX_NAME_BYTES: usize = 512;

/// An image, as one team asks for it. Nodes send this to each other.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ImageName {
    pub team: TeamId,
    pub name: String,
    pub login: Option<Credentials>,
    /// Whether the name was given as a template's. If it can't be pulled, that is not found.
    pub stands_for_template: bool,
}

/// Its layers stay for as long as it does.
#[derive(Debug)]
struct Pulled {
    files: ImageFiles,
    _scratch: Scratch,
}

type Pulling = Shared<BoxFuture<'static, Result<Arc<Pulled>>>>;

#[derive(Debug)]
pub struct Images {
    tools: Arc<BuildTools>,
    tasks: Tasks,
    pulls: Mutex<HashMap<ImageName, (Pulling, Arc<Progress>)>>,
    tags: Mutex<HashMap<ImageName, (Instant, Arc<Image>)>>,
}

impl Images {
    pub fn new(tools: Arc<BuildTools>, tasks: Tasks) -> Arc<Self> {
        Arc::new(Self { tools, tasks, pulls: Mutex::default(), tags: Mutex::default() })
    }

    /// Whether a name that is given as a template's can only be an image's.
    pub async fn is_image(&self, team: &TeamId, text: &str) -> Result<bool> {
        let store = &self.tools.store;
        match form_of(text) {
            Form::Template => Ok(false),
            // E2B puts the team's name before a template's.
            Form::Image { first } => {
                Ok(store.team_named(first).await?.is_none_or(|it| it.id != *team))
            }
            Form::Either { name } if store.has_name(team, &name.to_ascii_lowercase()).await? => {
                Ok(false)
            }
            Form::Either { name } => {
                let own = store.names(team).await?;
                let mut all = own.iter().map(String::as_str).chain(STOCK.map(|stock| stock.name));
                Ok(!all.any(|template| resembles(name, template)))
            }
        }
    }

    /// Pulls the image if need be, and makes a template of it. The pull goes on if this is dropped.
    pub async fn template(
        self: &Arc<Self>,
        image: &ImageName,
        size: Resize,
        datasets: Vec<Dataset>,
    ) -> Result<Arc<LoadedTemplate>> {
        let templates = &self.tools.templates;
        let shape = templates.shape_for_image(size)?;
        let pulled = self.join_pull(image)?.await?;
        templates.of_image(&image.team, &pulled.files, shape, datasets).await
    }

    /// Like [`Self::template`], but it says what it is waiting for before a client would give up.
    pub async fn template_promptly(
        self: &Arc<Self>,
        image: &ImageName,
        size: Resize,
        datasets: Vec<Dataset>,
    ) -> Result<Arc<LoadedTemplate>> {
        let wait = self.tools.templates.longest_wait();
        timeout(wait, self.template(image, size, datasets)).await.map_err(|_| {
            let state = match self.pulls.lock().get(image).map(|(_, it)| it.in_bytes()) {
                Some((done, all)) => {
                    format!("is being pulled ({} of {} MiB)", done >> 20, all >> 20)
                }
                None => "waits for the first boot of its size".into(),
            };
            Error::Preparing(format!("the image {} {state}; try again shortly", image.name))
        })?
    }

    /// The team's pulls that are under way: each one's name, and its bytes so far and in all.
    pub fn pulls(&self, team: &TeamId) -> Vec<(String, (u64, u64))> {
        let pulls = self.pulls.lock();
        let own = pulls.iter().filter(|(image, _)| image.team == *team);
        own.map(|(image, (_, progress))| (image.name.clone(), progress.in_bytes())).collect()
    }

    fn join_pull(self: &Arc<Self>, image: &ImageName) -> Result<Pulling> {
        let mut pulls = self.pulls.lock();
        if let Some((pulling, _)) = pulls.get(image) {
            return Ok(pulling.clone());
        }
        if image.name.len() > MAX_NAME_BYTES {
            return Err(Error::Invalid(format!(
                "an image's name has at most {MAX_NAME_BYTES} bytes"
            )));
        }
        if pulls.keys().filter(|it| it.team == image.team).count() >= MAX_PULLS_PER_TEAM {
            let why = format!(
                "the team has the maximum number of concurrent pulls, {MAX_PULLS_PER_TEAM}"
            );
            return Err(Error::OverQuota(why));
        }
        let (this, own, progress) = (self.clone(), image.clone(), Arc::<Progress>::default());
        let counted = progress.clone();
        let task = self.tasks.spawn(async move {
            let longest = seconds(this.tools.settings.timeout_seconds);
            let late = |_| anyhow!("it took over {longest:?} (builds.timeout_seconds)");
            let pull = async { timeout(longest, this.pull(&own, &counted)).await.map_err(late)? };
            let pulled = tokio::select! {
                _ = this.tasks.stopping() => Err(Error::stopping()),
                pulled = catch_panic(Box::pin(pull)) => pulled.flatten().map_err(|error| explain(&own, error)),
            };
            this.pulls.lock().remove(&own);
            pulled
        });
        let pulling = task.map(|joined| joined.context("pulling an image")?).boxed().shared();
        pulls.insert(image.clone(), (pulling.clone(), progress));
        Ok(pulling)
    }

    async fn pull(
        &self,
        asked: &ImageName,
        progress: &Arc<Progress>,
    ) -> anyhow::Result<Arc<Pulled>> {
        let scratch = self.tools.cache.scratch()?;
        let pull = Pull {
            tools: &self.tools,
            team: &asked.team,
            scratch: &scratch,
            progress,
            say: &|_| {},
        };
        let registry = || pull.registry(&asked.name, asked.login.clone());
        let recent =
            self.tags.lock().get(asked).filter(|it| it.0.elapsed() < TAG_LIFETIME).cloned();
        let mut files = match recent {
            Some((_, image)) => pull.files(&image, registry()).await?,
            None => {
                let source = registry().await?;
                let image = Arc::new(pull.describe(&source).await?);
                self.remember(asked, &image)?;
                pull.files(&image, async { Ok(source) }).await?
            }
        };
        // As in Docker.
        files.defaults.workdir.get_or_insert("/".into());
        if files.defaults.user.is_empty() {
            files.defaults.user = "0".into();
        }
        Ok(Arc::new(Pulled { files, _scratch: scratch }))
    }

    fn remember(&self, name: &ImageName, image: &Arc<Image>) -> anyhow::Result<()> {
        let is_small = serde_json::to_vec(&(name, &**image))?.len() <= MAX_REMEMBERED_BYTES;
        let mut tags = self.tags.lock();
        tags.retain(|_, (since, _)| since.elapsed() < TAG_LIFETIME);
        if is_small && tags.len() < MAX_TAGS {
            tags.insert(name.clone(), (Instant::now(), image.clone()));
        }
        Ok(())
    }
}

impl Progress {
    fn in_bytes(&self) -> (u64, u64) {
        (self.done_bytes.load(Relaxed), self.bytes.load(Relaxed))
    }
}

/// What is wrong with an image or its registry is for the caller to mend.
fn explain(image: &ImageName, error: anyhow::Error) -> Error {
    let message = format!("pulling {}: {error:#}", image.name);
    match (error.is::<NotFound>(), Error::from(error)) {
        (_, Error::Internal(_)) if image.stands_for_template => {
            Error::NotFound(format!("template '{}' not found; {message}", image.name))
        }
        (true, _) => Error::NotFound(message),
        (_, Error::Internal(_)) => Error::Invalid(message),
        (_, typed) => typed,
    }
}
