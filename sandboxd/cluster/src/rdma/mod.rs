//! Reads another node's files by RDMA, with no work for that node's CPU.
//!
//! A pager asks for a [`Grant`] over the nodes' TLS link. It holds for one artifact, which has a
//! protection domain to itself, and it ends with that artifact or after [`GRANT_TIME`]. What is read
//! is checked like anything else, and after any failure the pager turns to TCP.

mod exports;
mod source;

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use sandboxd_rdma::Endpoint;
use serde::{Deserialize, Serialize};

pub use self::exports::Exports;
pub use self::source::RdmaSource;

const GRANT_TIME: Duration = Duration::from_secs(60);

/// Nodes of different releases send it to each other, so a new field needs a default.
#[derive(Debug, Serialize, Deserialize)]
pub struct Grant {
    responder: Endpoint,
    /// By the files' ids.
    files: HashMap<String, FileKeys>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct FileKeys {
    tables: u32,
    /// For each run of chunks with data, its offsets in the file.
    data: Vec<(Range<u64>, u32)>,
}
