//! Everything that a guest boots from: Debian's kernel, an initramfs that holds the agent, and the
//! root file systems of the stock templates. All of it comes from Debian's signed packages, or from
//! Python packages whose digests are pinned.

mod cache;
mod debian;
mod erofs_utils;
mod initramfs;
mod kernel;
mod stock;

pub use cache::{Cache, digest, link_or_copy};
pub use debian::Debian;
pub use erofs_utils::replace_old_erofs_utils;
pub use initramfs::{AGENT, write_initramfs};
pub use kernel::Kernel;
pub use stock::{BASE, INTERPRETER, STOCK, Stock};
