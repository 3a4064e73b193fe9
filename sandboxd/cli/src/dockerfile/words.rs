//! A Dockerfile's quoting. Variables are left to the build, which alone knows the image's.

use anyhow::{Result, ensure};

/// Removes quotes and escapes, and with `split` ends a word at each bare space. In the result, a
/// dollar sign that starts no variable has a backslash.
pub fn words(text: &str, escape: char, split: bool) -> Result<Vec<String>> {
    let (mut words, mut word) = (Vec::new(), None::<String>);
    let (mut quote, mut braces, mut characters) = (None, 0_usize, text.chars().peekable());
    while let Some(character) = characters.next() {
        if character.is_whitespace() && split && quote.is_none() && braces == 0 {
            words.extend(word.take());
            continue;
        }
        let word = word.get_or_insert_default();
        let is_escapable = |next: &char| quote.is_none() || ['"', '$', escape].contains(next);
        match (character, quote) {
            (_, Some(open)) if character == open => quote = None,
            (_, Some('\'')) => *word += &literal(&character.to_string()),
            _ if character == escape => {
                *word += &literal(&characters.next_if(is_escapable).unwrap_or(escape).to_string())
            }
            ('"' | '\'', None) => quote = Some(character),
            _ => {
                match (character, characters.peek()) {
                    ('$', Some('{')) => braces += 1,
                    ('}', _) => braces = braces.saturating_sub(1),
                    _ => {}
                }
                word.push(character);
            }
        }
    }
    ensure!(quote.is_none(), "a quote is not closed");
    words.extend(word);
    Ok(words)
}

pub fn literal(text: &str) -> String {
    text.replace('$', r"\$")
}

/// A shell command that goes on over several lines, as the one line that Docker makes of it.
pub fn join_lines(text: &str, escape: char) -> String {
    let lines = text
        .lines()
        .enumerate()
        .filter(|(index, line)| *index == 0 || !line.trim_start().starts_with('#'));
    lines.map(|(_, line)| line.trim_end().strip_suffix(escape).unwrap_or(line)).collect()
}

/// The parser sees a here-document only right after RUN, so its marker is repeated there. Lines
/// keep their numbers, and lose their carriage returns.
pub fn announce_here_documents(text: &str) -> String {
    let announce = |line: &str| {
        let (_, command) = line
            .trim_start()
            .split_once([' ', '\t'])
            .filter(|(word, _)| word.eq_ignore_ascii_case("run"))?;
        let marker = command.split_once("<<")?.1.split([' ', '\t', '>', '|', ';', '&']).next()?;
        let closing = marker.trim_start_matches('-').trim_matches(['"', '\'']);
        let is_closed = !closing.is_empty()
            && text.lines().any(|line| line.trim_start_matches('\t') == closing);
        // A flag must stay first, to be refused by its name.
        (is_closed && !command.trim_start().starts_with("--"))
            .then(|| format!("RUN <<{marker} {command}"))
    };
    text.lines().map(|line| announce(line).unwrap_or(line.into()) + "\n").collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn quotes_and_escapes_go_as_in_docker() {
        let found =
            words(r#"A="x y" B='$z "' C=a\ b\$ D="\n\"$E" F=${G:-a b} H="""#, '\\', true).unwrap();
        assert_eq!(found, ["A=x y", r#"B=\$z ""#, r"C=a b\$", r#"D=\n"$E"#, "F=${G:-a b}", "H="]);
        assert!(words("'a", '\\', true).is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn what_is_in_single_quotes_reaches_the_build_as_it_is(text in r#"[$\\{}" aé]{0,12}"#) {
            let word = words(&format!("'{text}'"), '\\', true).unwrap().concat();
            prop_assert_eq!(sandboxd_api::expand(&word, &|_| None).unwrap(), text);
        }
    }
}
