//! The API's calls for templates, their builds, and named snapshots.

use std::fs::File;

use reqwest::{Body, Method, header};
use sandboxd_api::{
    AcceptedBuild, BuildLogFilter, BuildPlan, BuildProgress, NewBuild, Snapshot, SnapshotFilter,
    Template, Transfer, UploadLink,
};
use tokio_util::io::ReaderStream;

use crate::client::{Client, send};
use crate::error::{Error, Result};

const CHUNK_BYTES: usize = 256 << 10;

impl Client {
    /// The stock templates, and then the team's.
    pub async fn templates(&self) -> Result<Vec<Template>> {
        let mut all = self.list(&["default-templates"], &()).await?;
        all.extend(self.list(&["templates"], &()).await?);
        Ok(all)
    }

    pub async fn snapshots(&self) -> Result<Vec<Snapshot>> {
        self.list(&["snapshots"], &()).await
    }

    pub async fn snapshot_named(&self, name: &str) -> Result<Option<Snapshot>> {
        let filter = SnapshotFilter { name: Some(name.into()), sandbox_id: None };
        Ok(self.list(&["snapshots"], &filter).await?.into_iter().next())
    }

    /// Deletes a template, a snapshot, or with `name:tag` one tag of either.
    pub async fn delete_template(&self, name: &str) -> Result<()> {
        self.delete(&["templates", name]).await
    }

    /// Does what the first create from the template would wait for.
    pub async fn prepare_template(&self, name: &str) -> Result<()> {
        send(self.request(Method::POST, &["sandboxd", "v1", "templates", name, "prepare"])).await
    }

    /// For the operator, whose key must name a team. It returns the whole name.
    pub async fn export(&self, name: &str) -> Result<String> {
        self.post(&["sandboxd", "v1", "exports"], &Transfer { name: Some(name.into()) }).await
    }

    /// Likewise.
    pub async fn import(&self, name: Option<String>) -> Result<String> {
        self.post(&["sandboxd", "v1", "imports"], &Transfer { name }).await
    }

    /// Returns once a create from the image would not wait.
    pub async fn pull(&self, pull: &sandboxd_api::NewPull) -> Result<()> {
        send(self.request(Method::POST, &["sandboxd", "v1", "pulls"]).json(pull)).await
    }

    pub async fn pulls(&self) -> Result<Vec<sandboxd_api::Pull>> {
        self.get(&["sandboxd", "v1", "pulls"], &()).await
    }

    pub async fn empty_build_cache(&self) -> Result<()> {
        self.delete(&["sandboxd", "v1", "build-cache"]).await
    }

    /// Sends the files for a build's step, unless the daemon has that hash already.
    pub async fn upload(&self, template: &str, hash: &str, file: File) -> Result<()> {
        let link: UploadLink = self.get(&["templates", template, "files", hash], &()).await?;
        if link.present {
            return Ok(());
        }
        let length = file.metadata().map_err(Error::io("reading the upload"))?.len();
        let chunks = ReaderStream::with_capacity(tokio::fs::File::from(file), CHUNK_BYTES);
        let request = self.http.put(link.url).header(header::CONTENT_LENGTH, length);
        send(request.body(Body::wrap_stream(chunks))).await
    }

    pub async fn start_build(&self, new: &NewBuild, plan: &BuildPlan) -> Result<AcceptedBuild> {
        let build: AcceptedBuild = self.post(&["v3", "templates"], new).await?;
        let path = ["v2", "templates", &build.template_id, "builds", &build.build_id];
        self.post::<()>(&path, plan).await?;
        Ok(build)
    }

    pub async fn build_progress(
        &self,
        build: &AcceptedBuild,
        filter: &BuildLogFilter,
    ) -> Result<BuildProgress> {
        let path = ["templates", &build.template_id, "builds", &build.build_id, "status"];
        self.get(&path, filter).await
    }
}
