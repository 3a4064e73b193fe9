//! The paths that a Dockerfile reads, so that a large folder needn't be sent whole. In doubt, the
//! answer is always the one that sends more.

use std::collections::BTreeSet;
use std::path::{Component, Path};
use std::sync::LazyLock;

use regex::Regex;
use sandboxd_api::{Instruction, instructions};

/// Every file that it can read has a path that starts with one of these texts. With none, it may
/// read any.
pub fn sources(text: &str) -> Option<Vec<String>> {
    let mut paths = Vec::new();
    for Instruction { keyword, flags, arguments, .. } in instructions(text)? {
        let values = |name| flags.iter().filter_map(move |flag| flag.strip_prefix(name));
        match keyword.as_str() {
            "ADD" | "COPY" if values("--from=").next().is_none() => {
                paths.extend(copied(&arguments))
            }
            "RUN" => paths.extend(values("--mount=").filter_map(mounted)),
            _ => {}
        }
    }
    paths.iter().map(|path| plain_start(path)).collect()
}

/// Names such as `oci-archive:image.tar` in the lines that can name an image, or in a build's
/// arguments.
pub fn archives<'a>(
    text: &'a str,
    arguments: impl Iterator<Item = &'a String>,
) -> BTreeSet<&'a str> {
    static NAME: LazyLock<Regex> = LazyLock::new(|| {
        let before = r#"^\u{feff}?\s*(?:from\s+(?:--\S+\s+)*)?|^\s*arg\s.*=["']?|from="#;
        Regex::new(&format!(r#"(?im)(?:{before})((?:oci|docker)-archive:[^\s"',]+)"#))
            .expect("it is valid")
    });
    let texts = arguments.map(String::as_str).chain([text]);
    texts
        .flat_map(|text| NAME.captures_iter(text))
        .filter_map(|it| Some(it.get(1)?.as_str()))
        .collect()
}

fn copied(arguments: &str) -> Vec<String> {
    let by_spaces = |_| arguments.split_whitespace().map(Into::into).collect();
    let mut words: Vec<String> = serde_json::from_str(arguments).unwrap_or_else(by_spaces);
    words.pop();
    words.retain(|word| !word.starts_with("<<") && !word.contains("://"));
    words
}

fn mounted(options: &str) -> Option<String> {
    if options.contains(['$', '"', '\'']) {
        return Some(".".into());
    }
    let value =
        |name: &str| options.split(',').find_map(|it| it.strip_prefix(name)?.strip_prefix('='));
    let reads_context = value("type").is_none_or(|kind| kind == "bind") && value("from").is_none();
    reads_context.then(|| value("source").or(value("src")).unwrap_or(".").into())
}

/// A path up to its first wildcard.
fn plain_start(path: &str) -> Option<String> {
    let parts = Path::new(path)
        .components()
        .filter(|part| !matches!(part, Component::RootDir | Component::CurDir));
    let clean = parts.map(|part| part.as_os_str().to_string_lossy()).collect::<Vec<_>>().join("/");
    let start = clean.split(['*', '?', '[']).next()?;
    let is_plain = !clean.contains(['$', '\\', '"', '\'']) && !clean.contains("..");
    (is_plain && !start.is_empty()).then(|| start.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = "FROM a AS b\ncopy --chmod=755 [\"./bin/x y\", \"/req*.txt\", \"/d/\"]\n\
        COPY --from=b /etc /e\nADD https://a.test/b \\\n src/ /f/\nCOPY <<E /g\nCOPY . .\nE\n\
        RUN --mount=type=cache,target=/c --mount=source=lock,target=/l true\n";

    #[test]
    fn only_the_paths_that_it_names_are_needed() {
        assert_eq!(sources(FILE).unwrap(), ["bin/x y", "req", "src", "lock"]);
        for line in [
            "COPY . .",
            "COPY *.a /",
            "ADD $A /",
            "COPY a/../b /",
            "RUN --mount=target=/a b",
            "ONBUILD COPY a b",
        ] {
            assert_eq!(sources(&format!("{FILE}{line}")), None, "{line}");
        }
    }

    #[test]
    fn archives_are_found_only_where_an_image_can_be_named() {
        let text = "\u{feff}from oci-archive:a AS b\r\nARG C=\"docker-archive:c\"\r\nRUN skopeo copy x oci-archive:no\r\nCOPY --from=oci-archive:d e f";
        let found = ["docker-archive:c", "oci-archive:a", "oci-archive:d", "oci-archive:g"];
        assert_eq!(archives(text, ["oci-archive:g".to_owned()].iter()), found.into());
    }
}
