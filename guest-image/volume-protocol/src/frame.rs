//! A message on the wire: its length in four bytes, least first, and then its postcard encoding.

use std::io::{self, Read};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::MAX_DATA_BYTES;

/// Leaves room for two paths beside the data.
pub const MAX_FRAME_BYTES: u32 = MAX_DATA_BYTES + (16 << 10);

/// The result starts with the length.
pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).expect("every message can be encoded");
    let length = u32::try_from(frame.len() - 4).unwrap_or(u32::MAX);
    frame[..4].copy_from_slice(&length.to_le_bytes());
    frame
}

/// Takes what follows the length.
pub fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    postcard::from_bytes(body).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

pub fn read_frame<T: DeserializeOwned>(stream: &mut impl Read) -> io::Result<T> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length);
    if length > MAX_FRAME_BYTES {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "a message is too long"));
    }
    let mut body = vec![0; length as usize];
    stream.read_exact(&mut body)?;
    decode(&body)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::*;

    /// Agents in stored snapshots send these bytes.
    #[test]
    fn the_encoding_of_the_last_request_and_the_last_answer_stays() {
        let file = FileId { inode: 300, birth: 2 };
        let unlock = Request::Unlock { file, owner: LockOwner::Flock(3) };
        assert_eq!(encode(&unlock), [6, 0, 0, 0, 21, 172, 2, 2, 1, 3]);
        let reply = Reply { answer: Ok(Answer::Conflict(None)), folders: vec![], lease: Some(7) };
        assert_eq!(encode(&reply), [6, 0, 0, 0, 0, 6, 0, 0, 1, 7]);
    }

    #[test]
    fn a_length_over_the_limit_is_refused_before_its_body_is_read() {
        let error = read_frame::<Request>(&mut &(MAX_FRAME_BYTES + 1).to_le_bytes()[..]);
        assert_eq!(error.unwrap_err().kind(), io::ErrorKind::InvalidData);
    }
}
