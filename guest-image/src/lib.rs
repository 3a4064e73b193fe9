//! Everything that a guest boots from: Debian's kernel, an initramfs that holds the agent, and the
//! root file systems of the stock templates. All of it comes from Debian's signed packages.

mod cache;
mod debian;
mod initramfs;
mod kernel;
mod stock;

pub use cache::{Cache, digest, link_or_copy};
pub use debian::Debian;
pub use initramfs::{AGENT, write_initramfs};
pub use kernel::Kernel;
pub use stock::{BASE, Stock};
