//! Shares one Chromium among several sandboxes, each of which sees what looks like its own browser.
//!
//! ```text
//!  root daemon                             browser jail: no privilege, no network
//!  BrowserPool ------- starts -----------> service --- one pipe of CDP --- Chromium
//!  SandboxBrowser --- clients' sockets --> session: router, proxy, files <-- its contexts' traffic
//!                 <-- asks for a socket ---'
//! ```
//!
//! Each sandbox has a [`SandboxBrowser`], which opens a session for it in a browser when its first
//! client connects. The daemon only passes sockets back and forth. The service parses everything
//! that clients, guests and pages send, and its `router` decides who may see and do what.
//!
//! Where sandboxes are KVM guests, the jail is inside a VM, and [`vm`] stands between it and the
//! daemon. Neither of them can tell.

mod governor;
mod install;
mod pool;
mod router;
mod runtime;
mod sandbox_browser;
mod service;
mod settings;
pub mod vm;
mod wire;

pub use governor::Governor;
pub use install::Chromium;
pub use pool::{BrowserPool, Counts, Error, Group, Parts};
pub use runtime::{Instance, JailRuntime, Launcher, Runtime};
pub use sandbox_browser::{Guest, SandboxBrowser};
pub use service::serve;
pub use settings::{Isolation, Settings};
pub use wire::{Caller, Dial, Identity};
