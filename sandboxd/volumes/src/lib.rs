//! Teams' volumes: folders that outlive sandboxes, and that many of those can mount at once.
//!
//! A volume is a row and a folder. The daemon never looks into that folder, since guests write it:
//! an unprivileged server does, and the daemon only connects clients to that. In a cluster the
//! folders lie on a shared file system, and each node runs its own servers.

mod account;
mod catalog;
mod content;
mod folders;
mod freeze;
mod mounts;
mod resolve;
mod servers;
mod settings;
mod state;

pub use self::content::Content;
pub use self::mounts::{Mounts, Plan};
pub use self::servers::{Launcher, mark_for_recount};
pub use self::settings::Settings;
pub use self::state::{Parts, Volumes};
