//! The types of events. The second word of each is its category.

pub const CREATED: &str = "sandbox.lifecycle.created";
pub const UPDATED: &str = "sandbox.lifecycle.updated";
pub const PAUSED: &str = "sandbox.lifecycle.paused";
pub const RESUMED: &str = "sandbox.lifecycle.resumed";
pub const CHECKPOINTED: &str = "sandbox.lifecycle.checkpointed";
pub const KILLED: &str = "sandbox.lifecycle.killed";
pub const COMMAND_STARTED: &str = "sandbox.command.started";
pub const COMMAND_EXITED: &str = "sandbox.command.exited";
pub const CODE: &str = "sandbox.command.cell";
pub const TUNNEL: &str = "sandbox.command.tunnel";
pub const FILE_READ: &str = "sandbox.file.read";
pub const FILE_WRITTEN: &str = "sandbox.file.written";
pub const FILE_MOVED: &str = "sandbox.file.moved";
pub const FOLDER_MADE: &str = "sandbox.file.mkdir";
pub const FILE_REMOVED: &str = "sandbox.file.removed";
pub const ALLOWED: &str = "sandbox.network.allowed";
pub const REFUSED: &str = "sandbox.network.refused";
pub const REQUEST: &str = "sandbox.network.request";
pub const DROPPED: &str = "sandbox.network.unrecorded";
pub const SECRET_CREATED: &str = "team.secret.created";
pub const SECRET_UPDATED: &str = "team.secret.updated";
pub const SECRET_REMOVED: &str = "team.secret.removed";
pub const KEY_CREATED: &str = "team.key.created";
pub const KEY_RENAMED: &str = "team.key.renamed";
pub const KEY_REMOVED: &str = "team.key.removed";

/// What users can ask for.
pub const ALL: [&str; 25] = [
    CREATED,
    UPDATED,
    PAUSED,
    RESUMED,
    CHECKPOINTED,
    KILLED,
    COMMAND_STARTED,
    COMMAND_EXITED,
    CODE,
    TUNNEL,
    FILE_READ,
    FILE_WRITTEN,
    FILE_MOVED,
    FOLDER_MADE,
    FILE_REMOVED,
    ALLOWED,
    REFUSED,
    REQUEST,
    DROPPED,
    SECRET_CREATED,
    SECRET_UPDATED,
    SECRET_REMOVED,
    KEY_CREATED,
    KEY_RENAMED,
    KEY_REMOVED,
];
pub const CATEGORIES: [&str; 6] = [LIFECYCLE, COMMAND, "file", "network", "secret", "key"];
pub const LIFECYCLE: &str = "lifecycle";
/// These may quote passwords.
pub const COMMAND: &str = "command";

/// What the host has measured of one VM. Only the route for metrics serves it.
pub const SAMPLES: &str = "sandbox.metrics.sampled";
