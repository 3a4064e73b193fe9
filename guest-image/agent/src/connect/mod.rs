//! The Connect RPC protocol with its JSON codec, which is all that E2B's clients use.

pub mod frame;
mod request;
mod response;

pub use request::{Call, ClientStream, ServerStream, Unary};
pub use response::{Events, StreamError};

use crate::error::Error;

const MAX_MESSAGE_BYTES: usize = 16 << 20;

fn too_large() -> Error {
    Error::invalid(format!(
        "a message may have at most {} MiB, in base64; send input in smaller pieces",
        MAX_MESSAGE_BYTES >> 20
    ))
}

/// The message with no fields.
#[derive(Debug, serde::Serialize, serde::Deserialize)]
pub struct Empty {}
