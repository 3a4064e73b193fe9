//! A sandbox's history of steps, and the files that differ between two of its states.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct History {
    /// Whether the sandbox takes a checkpoint after each step.
    pub enabled: bool,
    /// The last 1,000, and older ones that still have checkpoints. The oldest comes first.
    pub steps: Vec<Step>,
    /// What the checkpoints store beyond the largest one.
    pub size_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Step {
    /// It counts from 0, and no number is used twice in one history.
    pub number: u32,
    pub kind: StepKind,
    /// The command, the code or the paths, cut to 1 KiB.
    pub description: String,
    /// For a command that was seen to end.
    #[schema(required)]
    pub exit_code: Option<i32>,
    pub at: Timestamp,
    /// The step that it went on from. That is the one before it, except after a rollback to a step.
    #[schema(required)]
    pub parent: Option<u32>,
    /// Whether a rollback has taken it back.
    pub undone: bool,
    /// Whether the state after it is still stored.
    pub has_checkpoint: bool,
    /// False if the checkpoint has only the files.
    pub memory: bool,
    /// Why it got no checkpoint, or one without memory.
    #[schema(required)]
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum StepKind {
    Start,
    Command,
    Code,
    Write,
    Move,
    Remove,
    Mkdir,
    Rollback,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct DiffRequest {
    /// The default is the sandbox's template.
    pub from: Option<Revision>,
    /// The default is the sandbox as it is now.
    pub to: Option<Revision>,
    /// The absolute path of the only file or folder to compare.
    pub path: Option<String>,
    /// If false, no patches are made.
    pub patches: Option<bool>,
}

/// The number of a step, or the name of a snapshot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = "the number of a step, or the name of a snapshot")]
pub enum Revision {
    Step(u32),
    Snapshot(String),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Diff {
    /// In the order of their paths.
    pub changes: Vec<FileChange>,
    /// Whether some may be left out, for being past 10,000 or in a very deep folder.
    pub truncated: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct FileChange {
    pub path: String,
    pub change: Change,
    #[schema(required)]
    pub before: Option<FileState>,
    #[schema(required)]
    pub after: Option<FileState>,
    /// A unified diff, for UTF-8 text of up to 256 KiB whose content differs. One answer has up
    /// to 8 MiB of these.
    #[schema(required)]
    pub patch: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Change {
    Added,
    Modified,
    Removed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct FileState {
    #[serde(rename = "type")]
    pub kind: FileKind,
    /// 0 for all but a file.
    pub size: u64,
    /// The permission bits.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// Where a link points.
    #[schema(required)]
    pub target: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum FileKind {
    File,
    Dir,
    Symlink,
    /// A pipe, a socket or a device.
    Other,
}
