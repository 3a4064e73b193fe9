//! The API's calls for secrets.

use sandboxd_api::{NewSecret, Secret, SecretUpdate};

use crate::client::Client;
use crate::error::Result;

impl Client {
    pub async fn create_secret(&self, new: &NewSecret) -> Result<Secret> {
        self.post(&["secrets"], new).await
    }

    pub async fn update_secret(&self, name: &str, update: &SecretUpdate) -> Result<Secret> {
        self.post(&["secrets", name], update).await
    }

    pub async fn secrets(&self) -> Result<Vec<Secret>> {
        self.list(&["secrets"], &()).await
    }

    pub async fn delete_secret(&self, name: &str) -> Result<()> {
        self.delete(&["secrets", name]).await
    }
}
