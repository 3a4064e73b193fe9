//! `sandboxd pull`, and the progress that `run` shows of a pull.

use std::time::Duration;

use anyhow::{Context, Result};
use sandboxd_api::{NewPull, RegistryLogin};
use sandboxd_client::Client;

use crate::print::{size, spinner};

const PASSWORD_VARIABLE: &str = "SANDBOXD_REGISTRY_PASSWORD";
const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Debug, Default, clap::Args)]
pub struct Login {
    /// For the image's registry. The password comes from SANDBOXD_REGISTRY_PASSWORD
    #[arg(long, value_name = "NAME")]
    registry_user: Option<String>,
}

impl Login {
    pub fn get(&self) -> Result<Option<RegistryLogin>> {
        let Some(username) = self.registry_user.clone() else { return Ok(None) };
        let password = std::env::var(PASSWORD_VARIABLE)
            .context(format!("--registry-user needs {PASSWORD_VARIABLE}"))?;
        Ok(Some(RegistryLogin::Password { username, password }))
    }
}

#[derive(Debug, clap::Args)]
pub struct Pull {
    #[arg(required = true, value_name = "IMAGE")]
    images: Vec<String>,
    #[command(flatten)]
    login: Login,
}

impl Pull {
    pub async fn run(self, client: &Client) -> Result<()> {
        for image in self.images {
            let pull = NewPull { image, image_registry: self.login.get()? };
            with_progress(client, &pull.image, client.pull(&pull)).await?;
        }
        Ok(())
    }
}

/// While `work` waits for the image to be pulled, a terminal shows how far that has come.
pub async fn with_progress<T>(client: &Client, image: &str, work: impl Future<Output = T>) -> T {
    let show = async {
        let mut shown = None;
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let pulls = client.pulls().await.unwrap_or_default();
            if let Some(pull) = pulls.iter().find(|pull| pull.image == image) {
                let (done, total) = (size(pull.done_bytes), size(pull.total_bytes));
                let bar = shown.get_or_insert_with(|| spinner(String::new()));
                bar.set_message(format!("pulling {image}: {done} of {total}"));
            }
        }
    };
    tokio::select! {
        done = work => done,
        never = show => never,
    }
}
