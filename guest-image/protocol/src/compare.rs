//! The calls with which the daemon compares two guests' files. Paths and names are percent-encoded,
//! since they need not be UTF-8.

use serde::{Deserialize, Serialize};

/// A longer file is never sent as text.
pub const MAX_TEXT_BYTES: u64 = 256 << 10;

/// One name in a folder. What isn't stored on the guest's disk or in its layers is left out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FolderEntry {
    pub name: String,
    /// With the bits of its type.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// Of a regular file.
    pub size: u64,
    /// Of a symbolic link.
    pub target: Option<String>,
    /// Its inode in the layers, if neither it nor anything below it has been written.
    pub layer_inode: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReadContents {
    pub paths: Vec<String>,
    pub with_text: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FileContent {
    /// BLAKE3, in hex.
    pub digest: String,
    /// None for a file that is long, has a NUL or is not UTF-8.
    pub text: Option<String>,
}
