//! Everything that a guest is given: Debian's kernel, an initramfs that holds the agent, the root
//! file systems of the stock templates, Buildah, and an SSH server. All of it comes from Debian's
//! signed packages, or from Python packages whose digests are pinned.

mod buildah;
mod cache;
mod debian;
mod erofs_utils;
mod initramfs;
mod kernel;
mod libraries;
mod ssh;
mod stock;

pub use buildah::Buildah;
pub use cache::{Cache, digest, link_or_copy};
pub use debian::Debian;
pub use erofs_utils::erofs_utils;
pub use initramfs::{AGENT, write_initramfs};
pub use kernel::Kernel;
pub use libraries::{libraries_in_tree, parse_libraries};
pub use ssh::SshServer;
pub use stock::{BASE, DESKTOP, DOCKER, INTERPRETER, MCP_GATEWAY, STOCK, Stock};
