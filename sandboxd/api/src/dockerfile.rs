//! Finds where a Dockerfile's instructions are. Buildah decides what they mean. This serves only to
//! send fewer files and to cache more, so whatever is unusual can be left unread.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

#[derive(Debug, PartialEq, Eq)]
pub struct Instruction {
    /// Its lines, without the last one's end and without its here-documents.
    pub span: Range<usize>,
    /// In capitals.
    pub keyword: String,
    /// Each as it is written, such as `--from=a`.
    pub flags: Vec<String>,
    /// The rest, on one line.
    pub arguments: String,
}

/// Returns none if the file has ONBUILD, another escape character, or something that isn't closed.
pub fn instructions(text: &str) -> Option<Vec<Instruction>> {
    static ESCAPE: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?im)^\W*#\s*escape\s*=\s*`"));
    if ESCAPE.is_match(text) {
        return None;
    }
    let start = text.len() - text.trim_start_matches('\u{feff}').len();
    let mut lines = text[start..].split_inclusive('\n').scan(start, |next, line| {
        let at = std::mem::replace(next, *next + line.len());
        Some((at, line.trim_end_matches(['\r', '\n'])))
    });
    let has_code =
        |(_, line): &(usize, &str)| !matches!(line.trim_start().chars().next(), None | Some('#'));
    let mut found = Vec::new();
    while let Some((first, mut line)) = lines.find(has_code) {
        let (mut joined, mut last) = (String::new(), first);
        while let Some(part) = line.trim_end_matches([' ', '\t']).strip_suffix('\\') {
            joined += part;
            (last, line) = lines.find(has_code)?;
        }
        let instruction = split(first..last + line.len(), &(joined + line))?;
        for (name, strips_tabs) in here_documents(&instruction) {
            lines.find(|(_, line)| {
                *line == name || (strips_tabs && line.trim_start_matches('\t') == name)
            })?;
        }
        found.push(instruction);
    }
    Some(found)
}

fn split(span: Range<usize>, line: &str) -> Option<Instruction> {
    fn first_word(text: &str) -> (&str, &str) {
        let (word, rest) = text.trim().split_once(char::is_whitespace).unwrap_or((text.trim(), ""));
        (word, rest.trim_start())
    }
    let ((keyword, mut rest), mut flags) = (first_word(line), Vec::<String>::new());
    while rest.starts_with("--") {
        let (flag, after) = first_word(rest);
        flags.push(flag.into());
        rest = after;
    }
    let is_open =
        |flag: &String| ['"', '\''].iter().any(|quote| flag.matches(*quote).count() % 2 == 1);
    let is_usual = !keyword.eq_ignore_ascii_case("onbuild") && !flags.iter().any(is_open);
    is_usual.then(|| Instruction {
        span,
        keyword: keyword.to_ascii_uppercase(),
        flags,
        arguments: rest.into(),
    })
}

/// The line that ends each, and whether tabs may come before that.
fn here_documents(instruction: &Instruction) -> Vec<(String, bool)> {
    static WORD: LazyLock<Regex> =
        LazyLock::new(|| pattern(r#"(\d*<<(-?)[ \t]*)?((?:"(?:\\.|[^"\\])*"|'[^']*'|\\.|\S)+)"#));
    if !["ADD", "COPY", "RUN"].contains(&&*instruction.keyword) {
        return Vec::new();
    }
    let of = |word: regex::Captures| {
        let is_start = word.get(1).is_some() && !word[3].contains('<');
        is_start.then(|| (word[3].replace(['"', '\'', '\\'], ""), &word[2] == "-"))
    };
    WORD.captures_iter(&instruction.arguments).filter_map(of).collect()
}

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("it is valid")
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = "# note\nfrom --platform=$P a AS b\n\nRUN --a=\"b\" c \\ \n  # why\n\n  d\n\
        RUN cat >a << 'E' && cat <<-F '<<G' \"a <<H\" $((1<<4)) <<<I\nFROM no\nE\nCOPY no\n\tF\nARG A";

    fn outline(text: &str) -> Option<Vec<String>> {
        let of = |it: Instruction| format!("{} {:?} {}", it.keyword, it.flags, it.arguments);
        Some(instructions(text)?.into_iter().map(of).collect())
    }

    #[test]
    fn continued_lines_and_here_documents_are_no_instructions() {
        let found = outline(FILE).unwrap();
        assert_eq!(found[..2], [r#"FROM ["--platform=$P"] a AS b"#, r#"RUN ["--a=\"b\""] c   d"#]);
        assert_eq!(found[3..], ["ARG [] A"]);
        for unusual in ["\nONBUILD RUN a", "\nRUN <<E", "\nRUN a \\", "\nCOPY --a='b c' d e"] {
            assert_eq!(outline(&format!("{FILE}{unusual}")), None, "{unusual}");
        }
        assert_eq!(outline(&format!("# escape=`\n{FILE}")), None);
    }

    proptest::proptest! {
        #![proptest_config(sandboxd_fuzz::config(500))]

        #[test]
        fn fuzz_a_file_reads_the_same_however_it_was_saved(
            damage in sandboxd_fuzz::damage(&["\n", "\\\n", "\"", "'", "#", "é", "<<", "\nE\n", "--", "\t"]),
        ) {
            let text = damage.to_text(FILE).replace(['\r', '\u{feff}'], "");
            let from_windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
            proptest::prop_assert_eq!(outline(&text), outline(&from_windows));
        }
    }
}
