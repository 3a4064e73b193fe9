//! A team's images are converted on the node that runs its builds, and the others read them from
//! there.

use std::sync::Arc;
use std::time::Duration;

use hyper::Request;
use sandboxd_builder::{ImageName, Images};
use sandboxd_common::Result;
use sandboxd_templates::Resize;

use super::Node;

/// How long a template is kept for the node that has asked for it, until that one has opened it.
const HOLD_TIME: Duration = Duration::from_secs(30);
/// For hashing the layers, on top of the time for a start.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(120);

impl Node {
    /// Returns the id of the image's template, or none if this node must make that itself.
    pub async fn ask_for_image(&self, image: &ImageName, size: Resize) -> Result<Option<String>> {
        let other = self.build_node(&image.team).filter(|it| it.name != self.members().name());
        let Some(other) = other else { return Ok(None) };
        let ask = async {
            let body = serde_json::to_vec(&(image, size))?;
            let request = Request::post("/peer/v1/images").body(body.into())?;
            let time_limit = self.parts.start_timeout + ANSWER_TIMEOUT;
            let answer = self.peers().ask(&other.address, request, time_limit).await?;
            anyhow::Ok(serde_json::from_slice::<Result<String>>(&answer)?)
        };
        match ask.await {
            Ok(answer) => answer.map(Some),
            Err(error) => {
                tracing::debug!(node = other.name, "asking for an image: {error:#}");
                Ok(None)
            }
        }
    }

    /// Answers [`Self::ask_for_image`].
    pub async fn offer_image(
        &self,
        images: &Arc<Images>,
        image: &ImageName,
        size: Resize,
    ) -> Result<String> {
        let loaded = images.template_promptly(image, size, Vec::new()).await?;
        self.parts.replicator.describe(&loaded.id).await?;
        let id = loaded.id.clone();
        self.parts.tasks.spawn_until_stopped(async move {
            tokio::time::sleep(HOLD_TIME).await;
            drop(loaded);
        });
        Ok(id)
    }
}
