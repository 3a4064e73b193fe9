//! Overwrites secrets in what a server returns, such as an error that quotes a token. Lengths stay
//! the same, so no framing changes.
//!
//! The guest sees where a reply is split, and can often choose how it ends. So what is held back
//! must not depend on whether it matches a secret, or the guest could guess one byte by byte.

use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use hyper::body::{Bytes, Frame};
use hyper::header::HeaderValue;
use hyper::{HeaderMap, StatusCode};
use memchr::memmem;
use tokio::time::timeout;

/// A shorter value would be found by chance, and masking would then damage a download.
const MIN_BYTES: usize = 12;
const FILLER: u8 = b'*';
/// Bytes that may begin a secret wait this long for the rest, since the server may be waiting too.
const HOLD_TIME: Duration = Duration::from_millis(200);

#[derive(Clone, Default)]
pub struct Mask {
    secrets: Vec<Vec<u8>>,
    /// Whether the secrets have only letters, digits and such, as nearly all do.
    are_tokens: bool,
    is_only_for_errors: bool,
    /// The end of the stream so far, as far as it could be a secret's start.
    tail: Vec<u8>,
    /// The end of the masked stream that has not been passed on.
    held: Vec<u8>,
}

impl Mask {
    pub fn new(secrets: impl IntoIterator<Item = Vec<u8>>) -> Self {
        let secrets: Vec<_> = secrets.into_iter().filter(|it| it.len() >= MIN_BYTES).collect();
        let are_tokens = secrets.iter().flatten().copied().all(is_of_token);
        Self { secrets, are_tokens, ..Self::default() }
    }

    /// For a secret that the server never gets, but that a proxy's error page may quote.
    pub fn only_for_errors(self) -> Self {
        Self { is_only_for_errors: true, ..self }
    }

    pub fn applies_to(&self, status: StatusCode) -> bool {
        !self.secrets.is_empty() && (!self.is_only_for_errors || status.as_u16() >= 400)
    }

    pub fn headers(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut() {
            let mut masked = value.as_bytes().to_vec();
            self.overwrite(value.as_bytes(), &mut masked);
            if let (true, Ok(masked)) = (masked != value.as_bytes(), HeaderValue::try_from(masked))
            {
                *value = masked;
            }
        }
    }

    /// `masked` is a copy of the end of `plain`.
    fn overwrite(&self, plain: &[u8], masked: &mut [u8]) {
        let gone = plain.len() - masked.len();
        for secret in &self.secrets {
            let mut from = 0;
            while let Some(start) = memmem::find(&plain[from..], secret).map(|at| from + at) {
                let end = (start + secret.len()).saturating_sub(gone);
                masked[start.saturating_sub(gone)..end].fill(FILLER);
                from = start + 1;
            }
        }
    }

    /// Returns what may be passed on now.
    fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        let (plain, mut masked) = ([&self.tail, bytes].concat(), [&self.held, bytes].concat());
        self.overwrite(&plain, &mut masked);
        let longest = self.secrets.iter().map(|secret| secret.len() - 1).max().unwrap_or(0);
        // No header's value has a line break.
        let may_be_secret =
            |byte: &&u8| if self.are_tokens { is_of_token(**byte) } else { **byte != b'\n' };
        let length = plain.iter().rev().take(longest).take_while(may_be_secret).count();
        self.tail = plain[plain.len() - length..].to_vec();
        self.held = masked.split_off(masked.len().saturating_sub(length));
        masked
    }

    /// Masks a body, or the bytes of a connection that has been upgraded.
    pub fn frames<E>(
        self,
        frames: impl Stream<Item = Result<Frame<Bytes>, E>> + Unpin,
    ) -> impl Stream<Item = Result<Frame<Bytes>, E>> {
        let batches = stream::unfold(Some((self, frames)), async |state| {
            let (mut mask, mut frames) = state?;
            let next = match mask.held.is_empty() {
                true => Ok(frames.next().await),
                false => timeout(HOLD_TIME, frames.next()).await,
            };
            let has_ended = matches!(next, Ok(None));
            let (data, last) = match next.ok().flatten().map(|it| it.map(Frame::into_data)) {
                Some(Ok(Ok(bytes))) => (mask.push(&bytes), None),
                Some(Ok(Err(mut trailers))) => {
                    trailers.trailers_mut().into_iter().for_each(|it| mask.headers(it));
                    (std::mem::take(&mut mask.held), Some(Ok(trailers)))
                }
                Some(Err(error)) => (Vec::new(), Some(Err(error))),
                None => (std::mem::take(&mut mask.held), None),
            };
            let data = (!data.is_empty()).then(|| Ok(Frame::data(data.into())));
            Some((
                stream::iter(data.into_iter().chain(last)),
                (!has_ended).then_some((mask, frames)),
            ))
        });
        batches.flatten()
    }
}

fn is_of_token(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-_.~+/=".contains(&byte)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SECRETS: [&str; 2] = ["abcabcabcabd", "cabd-and-more"];

    fn mask() -> Mask {
        Mask::new(SECRETS.into_iter().chain(["ab"]).map(Vec::from))
    }

    #[tokio::test]
    async fn what_only_looks_like_a_secrets_start_is_not_held_for_good() {
        let first = stream::iter([Ok::<_, ()>(Frame::data("x abc".into()))]);
        let frames = mask().frames(first.chain(stream::pending())).take(2);
        let data: Vec<_> = frames.map(|it| it.unwrap().into_data().unwrap()).collect().await;
        assert_eq!(data, ["x ", "abc"]);
    }

    #[test]
    fn what_is_held_does_not_tell_a_right_guess_from_a_wrong_one() {
        assert_eq!(["is abca", "is abcz"].map(|it| mask().push(it.as_bytes())), [b"is ", b"is "]);
        assert_eq!(mask().push(b"{\"an\": \"event\"}"), b"{\"an\": \"event\"}");
    }

    #[test]
    fn a_secret_with_spaces_is_found_across_chunks() {
        let mut mask = Mask::new([b"correct horse battery".into()]);
        let passed = ["a\ncorrect ", "horse battery\n"].map(|it| mask.push(it.as_bytes()));
        assert_eq!(passed.concat(), b"a\n*********************\n");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn exactly_the_secrets_are_masked_in_any_chunking(
            text in "(abc|abd|-and-more|abcabcabcabd|x){0,12}",
            size in 1..40_usize,
        ) {
            let mut expected = text.clone().into_bytes();
            for (start, secret) in (0..text.len()).flat_map(|at| SECRETS.map(|it| (at, it))) {
                if text[start..].starts_with(secret) {
                    expected[start..start + secret.len()].fill(FILLER);
                }
            }
            let mut mask = mask();
            let mut passed: Vec<_> =
                text.as_bytes().chunks(size).flat_map(|chunk| mask.push(chunk)).collect();
            passed.extend(mask.held);
            prop_assert_eq!(passed, expected);
        }
    }
}
