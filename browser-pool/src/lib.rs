//! One Chromium for several sandboxes, to each of which it looks like a browser of its own.
//!
//! ```text
//!  root daemon                   a cell: no privilege, no network
//!  Pool ---- starts ----------> service --- one pipe of CDP --- Chromium
//!  Desk ---- clients' sockets -> seat: router, proxy, files <-- its contexts' traffic
//!       <--- asks for a socket --'
//! ```
//!
//! A sandbox has a [`SandboxBrowser`], which gets it a *seat* in a browser when a client first comes. The
//! daemon only passes sockets back and forth. The service parses all that clients, guests and pages
//! send, and its `router` decides who may see and do what.

mod install;
mod pool;
mod router;
mod sandbox_browser;
mod service;
mod settings;
mod wire;

pub use install::install;
pub use pool::{BrowserPool, Counts, Error, Launcher, Parts};
pub use sandbox_browser::{Guest, SandboxBrowser};
pub use service::serve;
pub use settings::Settings;
pub use wire::{Caller, Dial, Identity};
