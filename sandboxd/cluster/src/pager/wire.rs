//! What a daemon says to its pager: one JSON request on each connection, and one answer. A pager
//! outlives an upgrade while guests map its files, so this may only be added to.

use std::collections::BTreeMap;
use std::time::Duration;

use sandboxd_snapshot::Patch;
use serde::{Deserialize, Serialize};

use crate::settings::S3Settings;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setup {
    pub credentials: String,
    pub s3: S3Settings,
    pub cluster_id: String,
    /// The bucket's.
    #[serde(default)]
    pub key: sandboxd_store::KeyBytes,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub path: String,
    pub id: String,
    pub index: String,
    /// The file's folder in the bucket.
    pub folder: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    SetUp(Setup),
    /// Freeze the slots at this uptime.
    Extend(Duration),
    /// Show these files in a folder, or only learn which nodes have them now.
    Show {
        view: String,
        files: Vec<Entry>,
        nodes: Vec<String>,
    },
    /// Show, under `name`, the file `base` with pages of others laid over it.
    ShowImage {
        name: String,
        base: Entry,
        packs: Vec<String>,
        patches: Vec<Patch>,
    },
    /// Return once these files are whole, or fail if a chunk takes so long.
    Fetch {
        files: Vec<String>,
        #[serde(rename = "patience")]
        time_limit: Duration,
    },
    /// Return once these blocks of a file are here, for another node that has asked for them.
    FetchBlocks {
        file: String,
        chunk: u64,
        blocks: u64,
    },
    /// Stop showing all whose names don't start with one of these. Open files stay readable.
    Keep(Vec<String>),
    Count,
    Quit,
}

/// What the pager has fetched since it started.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Traffic {
    /// By the kind of source, after decompression.
    pub fetched_bytes: BTreeMap<String, u64>,
    /// Counts blocks that it had already. A whole chunk from the bucket may bring some.
    pub refetched_bytes: u64,
    pub bad_chunks: u64,
    /// Whether it reads encrypted objects. The first release's doesn't.
    pub decrypts: bool,
}

pub type Answer = Result<Traffic, String>;
