//! Puts our messages into frames, and takes a client's out of them.

use bytes::{Buf, Bytes, BytesMut};
use guest_protocol::frame::{self, END_OF_STREAM, HEADER_BYTES, MESSAGE};
use serde::Serialize;
use serde_json::json;
use tokio_util::codec::Decoder;

use super::{MAX_MESSAGE_BYTES, too_large};
use crate::error::{Code, Error};

pub fn message(message: &impl Serialize) -> Bytes {
    encode(MESSAGE, message)
}

pub fn end_of_stream(error: Option<&Error>) -> Bytes {
    encode(END_OF_STREAM, &error.map_or(json!({}), |error| json!({"error": error})))
}

fn encode(flag: u8, value: &impl Serialize) -> Bytes {
    let json = serde_json::to_vec(value).expect("our messages have only string keys");
    frame::encode(flag, &json).into()
}

/// Splits a request body into its messages.
pub struct Messages;

impl Decoder for Messages {
    type Item = Bytes;
    type Error = Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> Result<Option<Bytes>, Error> {
        let Some((flag, length)) = frame::header(buffer) else {
            return Ok(None);
        };
        if flag != MESSAGE {
            let message = format!("a frame has the flags {flag:#x}; send uncompressed JSON frames");
            return Err(Error::new(Code::Unimplemented, message));
        }
        if length > MAX_MESSAGE_BYTES {
            return Err(too_large());
        }
        if buffer.len() < HEADER_BYTES + length {
            return Ok(None);
        }
        buffer.advance(HEADER_BYTES);
        Ok(Some(buffer.split_to(length).freeze()))
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::invalid(format!("the request's body broke off: {error}"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn messages_survive_any_chunking(sent: Vec<String>, chunk in 1..40_usize) {
            let wire: Vec<u8> = sent.iter().flat_map(message).collect();
            let (mut buffer, mut received) = (BytesMut::new(), Vec::new());
            for piece in wire.chunks(chunk) {
                buffer.extend_from_slice(piece);
                while let Some(json) = Messages.decode(&mut buffer).unwrap() {
                    received.push(serde_json::from_slice::<String>(&json).unwrap());
                }
            }
            prop_assert_eq!(received, sent);
            prop_assert!(buffer.is_empty());
        }

        #[test]
        fn fuzz_a_stream_gives_the_same_in_any_chunking(
            damage in sandboxd_fuzz::damage(&["\x02", "\x01\0\0\0"]),
            chunk in 1..40_usize,
        ) {
            let wire = damage.to(&["one", "", "three"].map(|it| message(&it)).concat());
            let read = |size: usize| {
                let (mut buffer, mut received) = (BytesMut::new(), Vec::new());
                for piece in wire.chunks(size) {
                    buffer.extend_from_slice(piece);
                    while let Some(json) = Messages.decode(&mut buffer).map_err(|it| it.message)? {
                        received.push(json);
                    }
                }
                Ok::<_, String>((received, buffer))
            };
            prop_assert_eq!(read(chunk), read(usize::MAX));
        }

        #[test]
        fn a_cut_frame_is_an_error(text: String, missing in 1..7_usize) {
            let frame = message(&text);
            let mut cut = BytesMut::from(&frame[..frame.len() - missing]);
            prop_assert!(Messages.decode_eof(&mut cut).is_err());
        }
    }

    #[test]
    fn an_oversized_frame_is_refused_from_its_header() {
        let error = Messages.decode(&mut BytesMut::from(&[0, 255, 0, 0, 0][..])).unwrap_err();
        assert!(error.message.contains("16 MiB"), "{}", error.message);
    }
}
