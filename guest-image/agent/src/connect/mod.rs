//! Encodes and decodes the messages of the Connect RPC protocol. Only its JSON codec is supported,
//! since E2B's clients use no other.

pub mod frame;

use crate::error::Error;

pub const MAX_MESSAGE_BYTES: usize = 16 << 20;

pub fn too_large() -> Error {
    Error::invalid(format!(
        "a message may have at most {} MiB, in base64; send input in smaller pieces",
        MAX_MESSAGE_BYTES >> 20
    ))
}

/// The message with no fields.
#[derive(Debug, serde::Serialize, serde::Deserialize)]
pub struct Empty {}
