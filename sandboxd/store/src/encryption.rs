//! Encrypts the columns that hold secrets.
//!
//! One random *data key* encrypts them, and the bucket. The database has that key only encrypted
//! with the operator's *encryption key*, so replacing the latter rewrites a single row.
//!
//! The first release can't decrypt. So a cluster goes on writing plain text until its last such
//! node has gone, and then encrypts what it has stored.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, anyhow};
use data_encoding::BASE64;
use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::cipher::{Cipher, KeyBytes};
use crate::error::{Error, Result};
use crate::sql::{Row, sql};
use crate::{Store, random_bytes};

/// No plain value of these columns starts like this.
const PREFIX: &str = "enc:";
/// Rows of the table `secrets`.
const DATA_KEY: &str = "data key";
const ENCRYPTING: &str = "encrypting";
/// Each table, a column by which its rows are found, the column to encrypt, and in which rows.
const EARLIER_COLUMNS: [(&str, &str, &str, &str); 6] = [
    ("sandboxes", "id", "env", "env <> '{}'"),
    ("sandboxes", "id", "access_token", "TRUE"),
    ("sandboxes", "id", "traffic_token", "TRUE"),
    ("snapshot_names", "snapshot_id", "env", "env <> '{}'"),
    ("idempotent_requests", "idempotency_key", "answer", "answer <> '{}'"),
    ("secrets", "name", "value", "(name IN ('peers', 'uploads') OR name LIKE 'ca %')"),
];

#[derive(Debug, Default)]
pub(crate) struct Encryption {
    keys: OnceLock<Keys>,
    is_on: AtomicBool,
}

struct Keys {
    columns: Cipher,
    bucket: KeyBytes,
}

impl std::fmt::Debug for Keys {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("Keys")
    }
}

impl Store {
    pub async fn has_data_key(&self) -> Result<bool> {
        Ok(self.plain_secret(DATA_KEY).await?.is_some())
    }

    /// Opens the data key with any of these keys, and encrypts it with the first if it wasn't. A new
    /// database gets one. Returns false if none of them fits.
    pub async fn unlock(&self, encryption_keys: &[KeyBytes]) -> Result<bool> {
        let ciphers: Vec<_> = encryption_keys.iter().map(Cipher::new).collect();
        let first = ciphers.first().context("there is no encryption key")?;
        let wrap = |key: &[u8]| BASE64.encode(&first.encrypt(key.to_vec()));
        let stored = self.agree_on(DATA_KEY, &wrap(&random_bytes::<32>())).await?;
        let stored = BASE64.decode(stored.as_bytes()).context("reading the data key")?;
        let open = |(index, cipher): (_, &Cipher)| Some((index, cipher.decrypt(&stored).ok()?));
        let Some((index, key)) = ciphers.iter().enumerate().find_map(open) else {
            return Ok(false);
        };
        if index > 0 {
            let sql = "UPDATE secrets SET value = $2 WHERE name = $1";
            self.durable.run(sql!(sql, DATA_KEY, wrap(&key))).await?;
            self.erase_old_values().await;
        }
        self.encryption.keys.get_or_init(|| Keys {
            columns: Cipher::new(&blake3::derive_key("sandboxd columns of the database", &key)),
            bucket: blake3::derive_key("sandboxd objects of the bucket", &key),
        });
        self.try_encrypting().await.map(|_| true)
    }

    /// Starts to encrypt what is written, unless a node is up that couldn't read it.
    pub async fn try_encrypting(&self) -> Result<bool> {
        if self.durable.is_remote && self.plain_secret(ENCRYPTING).await?.is_none() {
            if self.nodes().await?.iter().any(|node| node.is_up && !node.report.decrypts) {
                return Ok(false);
            }
            self.agree_on(ENCRYPTING, &Timestamp::now().to_string()).await?;
        }
        self.encryption.is_on.store(true, Ordering::SeqCst);
        Ok(true)
    }

    pub fn is_encrypting(&self) -> bool {
        self.encryption.is_on.load(Ordering::SeqCst)
    }

    /// Whether a cluster began to encrypt at least that long ago.
    pub async fn has_encrypted_for(&self, time: Duration) -> Result<bool> {
        let since = self.plain_secret(ENCRYPTING).await?.map(|it| it.parse::<Timestamp>());
        let since = since.transpose().context("reading when encryption began")?;
        Ok(since.is_some_and(|since| since.duration_until(Timestamp::now()).unsigned_abs() >= time))
    }

    pub fn bucket_key(&self) -> Result<KeyBytes> {
        Ok(self.keys_in_use()?.bucket)
    }

    /// Encrypts what was stored as plain text, and returns how many values that were.
    pub async fn encrypt_earlier_rows(&self) -> Result<u64> {
        let mut count = 0;
        for (table, key, column, only) in EARLIER_COLUMNS {
            let find = format!(
                "SELECT {key} AS id, {column} AS plain FROM {table} WHERE {key} >= $1 AND {only} \
                 AND {column} NOT LIKE '{PREFIX}%' ORDER BY {key} LIMIT 16"
            );
            let update =
                format!("UPDATE {table} SET {column} = $3 WHERE {key} = $1 AND {column} = $2");
            let mut from = String::new();
            while self.is_encrypting() {
                let decode =
                    |row: &Row| Ok((row.get::<String>("id")?, row.get::<String>("plain")?));
                let rows = self.readers.all(sql!(find.clone(), from), decode).await?;
                let Some((last, _)) = rows.last() else { break };
                from.clone_from(last);
                let updates = rows.iter().map(|(id, plain)| {
                    sql!(update.clone(), id, plain, self.encrypt(plain.clone()))
                });
                count += self.durable.transact(updates.collect()).await?.iter().sum::<u64>();
            }
        }
        if count > 0 {
            self.erase_old_values().await;
        }
        Ok(count)
    }

    /// SQLite leaves them in the file's free pages and in its log.
    async fn erase_old_values(&self) {
        let sql = sql!("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)");
        if !self.durable.is_remote
            && let Err(error) = self.durable.run(sql).await
        {
            tracing::warn!("the database's file may still have values that were replaced: {error}");
        }
    }

    /// Returns the secret of that name that all nodes share. The first node's `proposal` becomes
    /// it.
    pub async fn shared_secret(&self, name: &str, proposal: &str) -> Result<String> {
        self.decrypt(self.agree_on(name, &self.encrypt(proposal.into())).await?)
    }

    /// The next daemon to start makes new ones. `pattern` is as for SQL's LIKE.
    pub async fn forget_shared_secrets(&self, pattern: &str) -> Result<()> {
        self.durable.run(sql!("DELETE FROM secrets WHERE name LIKE $1", pattern)).await.map(drop)
    }

    /// Like [`Self::shared_secret`], for a value that needs no encryption.
    pub async fn agree_on(&self, name: &str, proposal: &str) -> Result<String> {
        let sql = "INSERT INTO secrets VALUES ($1, $2) ON CONFLICT (name) \
            DO UPDATE SET value = secrets.value RETURNING value AS id";
        Ok(self.durable.id(sql!(sql, name, proposal)).await?.expect("it inserts or updates"))
    }

    async fn plain_secret(&self, name: &str) -> Result<Option<String>> {
        self.readers.id(sql!("SELECT value AS id FROM secrets WHERE name = $1", name)).await
    }

    fn keys_in_use(&self) -> Result<&Keys> {
        let missing = || anyhow!("that needs the encryption key (encryption_key_file)").into();
        self.encryption.keys.get().ok_or_else(missing)
    }

    /// For what must never be stored as plain text.
    pub(crate) fn always_encrypt(&self, text: String) -> Result<String> {
        if !self.is_encrypting() {
            return Err(Error::Conflict("the cluster's upgrade is not finished".into()));
        }
        Ok(self.encrypt(text))
    }

    pub(crate) fn encrypt(&self, text: String) -> String {
        match self.encryption.keys.get().filter(|_| self.is_encrypting() && text != "{}") {
            Some(keys) => format!("{PREFIX}{}", BASE64.encode(&keys.columns.encrypt(text.into()))),
            None => text,
        }
    }

    pub(crate) fn decrypt(&self, text: String) -> Result<String> {
        let Some(encoded) = text.strip_prefix(PREFIX) else {
            return Ok(text);
        };
        let columns = &self.keys_in_use()?.columns;
        let open = || {
            anyhow::Ok(String::from_utf8(columns.decrypt(&BASE64.decode(encoded.as_bytes())?)?)?)
        };
        Ok(open().context("decrypting a value of the database")?)
    }

    pub(crate) fn encrypt_json(&self, value: &impl Serialize) -> String {
        self.encrypt(serde_json::to_string(value).expect("its keys are strings"))
    }

    pub(crate) fn decrypt_json<T: DeserializeOwned>(&self, row: &Row, column: &str) -> Result<T> {
        Ok(serde_json::from_str(&self.decrypt(row.get(column)?)?)?)
    }

    /// Makes a value of another database fit for this one.
    pub(crate) fn encrypt_again(&self, other: &Self, text: String) -> Result<String> {
        if text.starts_with(PREFIX) { self.always_encrypt(other.decrypt(text)?) } else { Ok(text) }
    }
}
