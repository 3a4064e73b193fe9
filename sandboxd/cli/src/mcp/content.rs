//! What a tool gives its model. The LangChain toolkit has the same bounds.

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use rmcp::model::ContentBlock;

pub const MAX_TEXT_BYTES: usize = 16_000;
/// In base64 this is the 5 MB that models' APIs take.
const MAX_IMAGE_BYTES: usize = 3_750_000;
const MAX_SIDE: u32 = 8000;
pub const MAX_IMAGES: usize = 4;
pub const NO_OUTPUT: &str = "[no output]";
const MIDDLE: usize = MAX_TEXT_BYTES / 2;

/// Keeps the start and the end of a stream, where a program says most.
#[derive(Default)]
pub struct Capture {
    kept: Vec<u8>,
    left_out: usize,
}

impl Capture {
    pub fn add(&mut self, bytes: impl AsRef<[u8]>) {
        self.kept.extend(bytes.as_ref());
        let excess = self.kept.len().saturating_sub(MAX_TEXT_BYTES);
        if excess > 0 {
            self.kept.drain(MIDDLE..MIDDLE + excess);
            self.left_out += excess;
        }
    }

    pub fn text(&self) -> String {
        let mut all = self.kept.clone();
        if self.left_out > 0 {
            all.splice(MIDDLE..MIDDLE, format!("\n[{} bytes left out]\n", self.left_out).bytes());
        }
        String::from_utf8_lossy(&all).into()
    }

    /// The text so far, and a note on why it ends there.
    pub fn error(&self, note: &str) -> anyhow::Error {
        anyhow::anyhow!("{}", format!("{}\n{note}", self.text()).trim_start())
    }
}

pub fn clip(words: &str) -> String {
    let mut capture = Capture::default();
    capture.add(words);
    capture.text()
}

/// It may hold output that is clipped already, and a note after that.
pub fn clip_error(error: &anyhow::Error) -> String {
    let words = format!("{error:#}");
    if words.len() > 2 * MAX_TEXT_BYTES { clip(&words) } else { words }
}

pub fn image_type(data: &[u8]) -> Option<&'static str> {
    match data {
        [0x89, b'P', b'N', b'G', ..] => Some("image/png"),
        [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
        [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] => Some("image/gif"),
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Some("image/webp"),
        _ => None,
    }
}

/// This finds a file that is half written, and a huge plot.
fn is_sound(kind: &str, data: &[u8]) -> bool {
    let word =
        |at: usize| data.get(at..).and_then(<[u8]>::first_chunk).copied().unwrap_or([0xff; 4]);
    let ends_near = |mark: &[u8], distance| {
        data[data.len().saturating_sub(distance)..].windows(mark.len()).any(|it| it == mark)
    };
    match kind {
        "image/png" => {
            u32::from_be_bytes(word(16).max(word(20))) <= MAX_SIDE && ends_near(b"IEND", 8)
        }
        "image/webp" => u32::from_le_bytes(word(4)) as usize + 8 <= data.len(),
        "image/gif" => data.ends_with(b";"),
        _ => ends_near(b"\xff\xd9", 4096),
    }
}

/// A model's API would refuse the whole conversation for one bad image.
pub fn image(data: &[u8]) -> ContentBlock {
    match image_type(data).filter(|kind| data.len() <= MAX_IMAGE_BYTES && is_sound(kind, data)) {
        Some(kind) => ContentBlock::image(BASE64_STANDARD.encode(data), kind),
        None => ContentBlock::text(format!(
            "[An image was left out: it is damaged, or over {MAX_IMAGE_BYTES} bytes or {MAX_SIDE} \
             pixels.]"
        )),
    }
}

pub fn image_of_base64(text: &str) -> ContentBlock {
    image(&BASE64_STANDARD.decode(text.trim()).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn both_ends_are_kept_in_any_chunking(count in 0..8000, size in 1..20_000_usize) {
            let all: String = (0..count).map(|number| format!("{number} ")).collect();
            let mut capture = Capture::default();
            all.as_bytes().chunks(size).for_each(|chunk| capture.add(chunk));
            let wanted = match all.len().saturating_sub(MAX_TEXT_BYTES) {
                0 => all,
                cut => {
                    format!("{}\n[{cut} bytes left out]\n{}", &all[..MIDDLE], &all[MIDDLE + cut..])
                }
            };
            prop_assert_eq!(capture.text(), wanted);
        }
    }
}
