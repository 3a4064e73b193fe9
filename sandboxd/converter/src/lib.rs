//! Turns a tar from an image, a guest or a volume into an erofs image, as it streams in.
//!
//! ```text
//! daemon --> reader: decompresses, hashes, checks and rewrites --> mkfs.erofs --> the image
//! ```
//!
//! Both processes have a uid of their own and no privilege, and reach no file but that image. No
//! file of the tar ever exists on the host.

mod converter;
mod process;
mod rewrite;

pub use converter::{Converter, MAX_CONVERSIONS};
pub use process::{CONVERT_COMMAND, run_converter};
pub use rewrite::{Kind, Limits};
