//! Connect's stream framing: a flag byte, a big-endian length, and that many bytes of JSON.

pub const CONTENT_TYPE: &str = "application/connect+json";
pub const HEADER_BYTES: usize = 5;
pub const MESSAGE: u8 = 0;
pub const END_OF_STREAM: u8 = 2;

/// The flag and the length of the frame that `bytes` start with, once its whole header is there.
pub fn header(bytes: &[u8]) -> Option<(u8, usize)> {
    let [flag, length @ ..] = *bytes.first_chunk::<HEADER_BYTES>()?;
    Some((flag, u32::from_be_bytes(length) as usize))
}

pub fn encode(flag: u8, json: &[u8]) -> Vec<u8> {
    let length = u32::try_from(json.len()).expect("our messages are small");
    [&[flag], &length.to_be_bytes()[..], json].concat()
}
