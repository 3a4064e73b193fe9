//! Reads OCI images, from a registry or from an archive.

mod chunks;
mod digest;
mod image;
mod registry;
mod retry;

pub use chunks::Chunks;
pub use digest::Digest;
pub use image::{Image, Layer, Settings, Source};
pub use registry::{
    AddressCheck, Credentials, Mirrors, NotFound, Repository, full_name, registry_of,
};
