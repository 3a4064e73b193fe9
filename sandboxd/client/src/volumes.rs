//! The API's calls for volumes and their files.

use reqwest::{Body, Method, RequestBuilder, Response};
use sandboxd_api::{
    NewVolume, NewVolumeEntry, Volume, VolumeAndToken, VolumeEntry, VolumeListing, VolumePath,
};

use crate::client::{Client, send};
use crate::error::Result;
use crate::http::open;

/// The files of one volume.
#[derive(Clone)]
pub struct VolumeFiles {
    client: Client,
    volume: VolumeAndToken,
}

impl std::fmt::Debug for VolumeFiles {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.volume.volume.fmt(formatter)
    }
}

/// Each of these takes a volume's name or its id.
impl Client {
    pub async fn create_volume(&self, name: &str) -> Result<Volume> {
        self.post(&["volumes"], &NewVolume { name: name.into(), ..Default::default() }).await
    }

    pub async fn volumes(&self) -> Result<Vec<Volume>> {
        self.get(&["volumes"], &()).await
    }

    pub async fn delete_volume(&self, name: &str) -> Result<()> {
        self.delete(&["volumes", name]).await
    }

    pub async fn freeze_volume(&self, name: &str) -> Result<Volume> {
        send(self.request(Method::POST, &["sandboxd", "v1", "volumes", name, "freeze"])).await
    }

    pub async fn volume_files(&self, name: &str) -> Result<VolumeFiles> {
        Ok(VolumeFiles { client: self.clone(), volume: self.get(&["volumes", name], &()).await? })
    }
}

impl VolumeFiles {
    fn request(&self, method: Method, kind: &str) -> RequestBuilder {
        let url = self.client.url(&["volumecontent", &self.volume.volume.volume_id, kind]);
        self.client.http.request(method, url).bearer_auth(&self.volume.token)
    }

    pub async fn stat(&self, path: &str) -> Result<VolumeEntry> {
        send(self.request(Method::GET, "path").query(&VolumePath { path: path.into() })).await
    }

    pub async fn list(&self, path: &str) -> Result<Vec<VolumeEntry>> {
        let query = VolumeListing { path: path.into(), depth: None };
        send(self.request(Method::GET, "dir").query(&query)).await
    }

    pub async fn read(&self, path: &str) -> Result<Response> {
        open(self.request(Method::GET, "file").query(&VolumePath { path: path.into() })).await
    }

    /// It replaces any file that is there, and makes the folders on the way.
    pub async fn write(&self, path: &str, mode: Option<u32>, body: Body) -> Result<VolumeEntry> {
        send(self.request(Method::PUT, "file").query(&forced(path, mode)).body(body)).await
    }

    pub async fn make_folder(&self, path: &str) -> Result<VolumeEntry> {
        send(self.request(Method::POST, "dir").query(&forced(path, None))).await
    }

    pub async fn remove(&self, path: &str) -> Result<()> {
        send(self.request(Method::DELETE, "path").query(&VolumePath { path: path.into() })).await
    }
}

fn forced(path: &str, mode: Option<u32>) -> NewVolumeEntry {
    NewVolumeEntry { path: path.into(), mode, force: Some(true), ..Default::default() }
}
