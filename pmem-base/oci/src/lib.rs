//! From an OCI image, in a registry or in an archive, to a tree that can be packed into a base.

mod chunks;
mod digest;
mod extract;
mod image;
mod registry;
mod unpacker;

pub use chunks::Chunks;
pub use extract::{Kind, UnpackLimits};
pub use image::{Image, Settings, Source};
pub use registry::{AddressCheck, Credentials, Mirrors, Repository};
pub use unpacker::{UNPACK_COMMAND, run_unpacker, unpack};
