//! Makes a guest's text safe for terminals and logs.

use anstream::adapter::strip_str;

pub const MAX_LINE_BYTES: usize = 2000;
const RESET: &str = "\x1b[0m";

/// Drops escape sequences and control characters.
pub fn printable(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_LINE_BYTES)]);
    let text = strip_str(&text).flat_map(str::chars);
    text.filter(|&character| character == '\t' || !character.is_control()).collect()
}

/// Keeps the sequences that set colours too. Their effect ends with the line.
pub fn colored(line: &[u8]) -> String {
    let (mut text, mut has_color) = (String::new(), false);
    for piece in line.chunk_by(|_, next| *next != 0x1b) {
        if let Some(rest) = piece.strip_prefix(b"\x1b[") {
            let length = rest.iter().take_while(|it| matches!(it, b'0'..=b'9' | b';')).count();
            if rest.get(length) == Some(&b'm') {
                text += &String::from_utf8_lossy(&piece[..length + 3]);
                has_color = true;
            }
        }
        text += &printable(piece);
    }
    if has_color && !text.ends_with(RESET) { text + RESET } else { text }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_colors_are_kept() {
        let line = "a\x1b[2J\x1b]0;title\x07b\u{9b}\t\x1b[1;32mc\x1b[?25md".as_bytes();
        assert_eq!(colored(line), "ab\t\x1b[1;32mcd\x1b[0m");
        assert_eq!(printable(line), "ab\tcd");
    }
}
