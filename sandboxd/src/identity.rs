//! Which node of which cluster a data folder is. A daemon removes the files that its database
//! doesn't name, so it must never open the folder with another's.

use std::fs;

use anyhow::{Context, Result, bail, ensure};
use sandboxd_store::{Imported, Store, check_name, random_hex};
use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::data_dir::DataDir;
use crate::encryption::Keys;

const FILE: &str = "node.json";
const FORMAT: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub struct Identity {
    format: u32,
    name: String,
    pub folder_id: String,
    pub cluster_id: String,
}

impl Identity {
    /// The database for a daemon that has claimed the folder.
    pub async fn open_store(data: &DataDir, config: &Config) -> Result<(Store, Option<Self>)> {
        let Some(url) = &config.database_url else {
            ensure!(
                data.has_database() || !Self::exists(data),
                "this data folder is a cluster's node; give it that cluster's database_url"
            );
            return Ok((data.store().await?, None));
        };
        ensure!(
            !data.has_database(),
            "this data folder has a database of its own; move that into the cluster with `sandboxd \
             node import`, or give the node a new data folder"
        );
        Self::connect(data, config, url).await.map(|(store, it)| (store, Some(it)))
    }

    /// Whether the folder is that of a cluster's node.
    pub fn exists(data: &DataDir) -> bool {
        data.path(FILE).exists()
    }

    async fn connect(data: &DataDir, config: &Config, url: &str) -> Result<(Store, Self)> {
        let known =
            Self::read(data).with_context(|| format!("reading {}", data.path(FILE).display()))?;
        let name = match (&config.cluster.name, &known) {
            (Some(name), _) => name.to_ascii_lowercase(),
            (None, Some(known)) => known.name.clone(),
            (None, None) => {
                fs::read_to_string("/proc/sys/kernel/hostname")?.trim().to_ascii_lowercase()
            }
        };
        check_name("a node", &name).context("cluster.name")?;
        let store = Store::connect(url, &name).await?;
        let cluster_id = cluster_id(&store).await?;
        let Some(known) = known else {
            let new = Self { format: FORMAT, name, folder_id: random_hex::<16>(), cluster_id };
            return data.write(FILE, &serde_json::to_vec(&new)?).map(|()| (store, new));
        };
        ensure!(
            known.name == name,
            "this data folder is the node '{}', not '{name}' (cluster.name)",
            known.name
        );
        ensure!(
            known.cluster_id == cluster_id,
            "this data folder is a node of another cluster than the one at database_url"
        );
        Ok((store, known))
    }

    fn read(data: &DataDir) -> Result<Option<Self>> {
        let json: serde_json::Value = match fs::read(data.path(FILE)) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            bytes => serde_json::from_slice(&bytes?)?,
        };
        let format = &json["format"];
        ensure!(
            *format == FORMAT,
            "it has format {format}, and this sandboxd reads format {FORMAT}"
        );
        Ok(Some(serde_json::from_value(json)?))
    }
}

/// A database gets one when it is first asked.
pub async fn cluster_id(store: &Store) -> Result<String> {
    Ok(store.agree_on("cluster", &random_hex::<8>()).await?)
}

/// Moves a claimed folder's database into the cluster's. After a failure, it may be run again.
pub async fn import(data: &DataDir, config: &Config, url: &str) -> Result<Imported> {
    if !data.has_database() {
        bail!("this data folder has no database of its own, so `sandboxd serve` joins it as it is");
    }
    let keys = Keys::read(data, config, true)?;
    let (single, (store, identity)) =
        (data.store().await?, Identity::connect(data, config, url).await?);
    keys.unlock(data, &store).await?;
    keys.unlock(data, &single).await?;
    single.encrypt_earlier_rows().await?;
    let imported = store.import(&single, &identity.folder_id).await.context("copying the rows")?;
    single.close().await;
    data.retire_database().map(|()| imported)
}
