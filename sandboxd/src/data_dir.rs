//! The data folder. `docs/formats.md` lists what is in it.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use sandboxd_store::Store;
use serde::{Deserialize, Serialize};

pub const DATABASE: &str = "sandboxd.db";
pub const API_KEY: &str = "api-key";
const OPERATOR_KEY: &str = "operator-key";
const ENDPOINT: &str = "endpoint.json";
pub const FIRST_TEAM: &str = "default";
/// A daemon that was just killed may have a child that still shares its lock.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub struct DataDir(PathBuf);

/// Where the daemon last listened.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Endpoint {
    pub url: String,
    pub domain: String,
    /// The local CA's certificate, unless the operator has given one of their own.
    #[serde(default)]
    pub ca_file: Option<PathBuf>,
}

impl DataDir {
    /// Opens the folder for a daemon, which owns it for as long as it holds the returned file.
    pub fn claim(path: &Path) -> Result<(Self, File)> {
        let open = || {
            fs::create_dir_all(path)?;
            std::io::Result::Ok((Self(path.canonicalize()?), File::create(path.join("lock"))?))
        };
        let (folder, lock) =
            open().with_context(|| format!("creating the data folder {}", path.display()))?;
        let started = Instant::now();
        while lock.try_lock().is_err() {
            if started.elapsed() > LOCK_TIMEOUT {
                bail!(
                    "another sandboxd is using {}; stop it, or give this one another --data-dir",
                    path.display()
                );
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        // What is inside is closed to others, whatever the folder's own mode.
        let parts =
            [Self::templates, Self::slots, Self::build_slots, Self::snapshots, Self::builds];
        for name in parts.map(|part| part(&folder)) {
            fs::create_dir_all(&name)?;
            fs::set_permissions(&name, Permissions::from_mode(0o700))?;
        }
        // SQLite gives its other files this one's mode.
        let database = File::options().append(true).create(true).open(folder.0.join(DATABASE))?;
        database.set_permissions(Permissions::from_mode(0o600))?;
        Ok((folder, lock))
    }

    /// Opens a folder that a daemon has used.
    pub fn existing(path: &Path) -> Result<Self> {
        match File::open(path.join(DATABASE)) {
            Ok(_) => Ok(Self(path.canonicalize()?)),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                bail!(
                    "{} holds no sandboxd data; run `sandboxd serve` first, or pass its --data-dir",
                    path.display()
                )
            }
            Err(error) => {
                Err(error).context(format!("reading {}, which takes root", path.display()))
            }
        }
    }

    pub fn templates(&self) -> PathBuf {
        self.0.join("templates")
    }

    pub fn build_slots(&self) -> PathBuf {
        self.slots().with_file_name("build-slots")
    }

    pub fn slots(&self) -> PathBuf {
        self.0.join("slots")
    }

    pub fn snapshots(&self) -> PathBuf {
        self.0.join("snapshots")
    }

    pub fn builds(&self) -> PathBuf {
        self.0.join("builds")
    }

    pub fn volumes(&self) -> PathBuf {
        self.0.join("volumes")
    }

    pub fn backup(&self) -> PathBuf {
        self.0.join("backup")
    }

    pub fn volume_servers(&self) -> PathBuf {
        self.0.join("volume-servers")
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn cluster(&self) -> PathBuf {
        self.0.join("cluster")
    }

    pub fn pool(&self) -> PathBuf {
        self.0.join("pool")
    }

    pub async fn store(&self) -> Result<Store> {
        Ok(Store::open(&self.0.join(DATABASE)).await?)
    }

    /// A cluster's node has only an empty file.
    pub fn has_database(&self) -> bool {
        self.0.join(DATABASE).metadata().is_ok_and(|file| file.len() > 0)
    }

    /// It stays under another name, for the operator to remove.
    pub fn retire_database(&self) -> Result<()> {
        let path = self.0.join(DATABASE);
        fs::rename(&path, path.with_added_extension("imported"))?;
        self.write(DATABASE, b"")
    }

    /// On the first start, makes a key. The database has only its hash, so the operator's copy is
    /// a file, which is written first: a key that nobody knows would be of no use.
    pub async fn ensure_first_key(&self, store: &Store) -> Result<()> {
        if !store.has_teams().await? {
            let key = Store::generate_key();
            self.write(API_KEY, format!("{key}\n").as_bytes())?;
            store.add_key(FIRST_TEAM, &key).await?;
        }
        Ok(())
    }

    pub fn first_key(&self) -> Result<String> {
        let path = self.0.join(API_KEY);
        let key = fs::read_to_string(&path).with_context(|| {
            format!("reading {}; `sandboxd key create` makes a key to put there", path.display())
        })?;
        Ok(key.trim().to_owned())
    }

    /// With this key, root's commands act for any team. Each start of the daemon writes it.
    pub fn save_operator_key(&self, key: &str) -> Result<()> {
        self.write(OPERATOR_KEY, key.as_bytes())
    }

    pub fn operator_key(&self) -> Result<String> {
        let path = self.0.join(OPERATOR_KEY);
        fs::read_to_string(&path)
            .with_context(|| format!("reading {}; has `sandboxd serve` started?", path.display()))
    }

    /// Whether a daemon has claimed the folder.
    pub fn is_claimed(&self) -> bool {
        File::open(self.0.join("lock")).is_ok_and(|lock| lock.try_lock_shared().is_err())
    }

    pub fn save_endpoint(&self, endpoint: &Endpoint) -> Result<()> {
        self.write(ENDPOINT, &serde_json::to_vec(endpoint)?)
    }

    pub fn endpoint(&self) -> Result<Endpoint> {
        let path = self.0.join(ENDPOINT);
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(&path)?)?);
        read().with_context(|| format!("reading {}; has `sandboxd serve` started?", path.display()))
    }

    /// Replaces a file whole, with one that only its owner can read.
    pub fn write(&self, name: &str, content: &[u8]) -> Result<()> {
        let write = || {
            let mut file = tempfile::NamedTempFile::new_in(&self.0)?;
            file.write_all(content)?;
            file.as_file().sync_all()?;
            file.persist(self.0.join(name))?;
            File::open(&self.0)?.sync_all()
        };
        write().with_context(|| format!("writing {}", self.0.join(name).display()))
    }
}
