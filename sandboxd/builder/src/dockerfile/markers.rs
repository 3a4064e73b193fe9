//! Closes the gaps in the keys of Buildah's cache. They lack the values of ARGs, except for RUN, the
//! flags of COPY, and the content of most bind mounts. So a label with a digest of those goes before
//! such an instruction, and becomes part of all later keys.

use std::collections::BTreeMap;

use guest_image::digest;
use sandboxd_api::{Instruction, instructions};

pub const MARKER: &str = "LABEL sandboxd.cache=";
/// Each may take a pass over the whole text.
const MAX_MARKERS: usize = 200;

/// Returns the text with the labels, or none if it can't be told where they belong. `mounted`
/// must differ whenever the context or an image does.
pub fn add_markers(
    text: &str,
    build_args: &BTreeMap<String, String>,
    mounted: &str,
) -> Option<String> {
    let all = instructions(text)?;
    let first_stage = all.iter().position(|it| it.keyword == "FROM").unwrap_or(all.len());
    let globals = &text[..all[..first_stage].last().map_or(0, |it| it.span.end)];
    let (mut marked, mut copied, mut markers) = (String::new(), 0, 0);
    for Instruction { span, keyword, flags, arguments } in &all[first_stage..] {
        let is_copy = keyword == "ADD" || keyword == "COPY";
        let kept: Vec<_> = flags.iter().map(String::as_str).filter(|flag| !is_link(flag)).collect();
        let inputs = match keyword.as_str() {
            "ARG" => vec![globals, arguments],
            "RUN" if flags.iter().any(|flag| is_unchecked_mount(flag)) => {
                vec![&text[..span.end], mounted]
            }
            _ if is_copy => {
                kept.iter().copied().filter(|flag| !flag.starts_with("--from=")).collect()
            }
            _ => Vec::new(),
        };
        marked += &text[copied..span.start];
        copied = span.start;
        if !inputs.is_empty() {
            markers += 1;
            if markers > MAX_MARKERS {
                return None;
            }
            marked += &format!("{MARKER}{}\n", digest_with_arguments(&inputs, build_args));
        }
        // That flag is only a hint for a cache, and Buildah would keep the files in memory for it.
        if is_copy && kept.len() < flags.len() {
            marked += &format!("{keyword} {} {arguments}", kept.join(" "));
            copied = span.end;
        }
    }
    Some(marked + &text[copied..])
}

/// It covers only the arguments that the texts may use, so one for a late step spares the early.
fn digest_with_arguments(texts: &[&str], build_args: &BTreeMap<String, String>) -> String {
    let words = texts
        .iter()
        .flat_map(|text| text.split(|sign: char| sign.is_whitespace() || "=\"'".contains(sign)));
    let used = words.filter_map(|word| build_args.get_key_value(word)).collect::<BTreeMap<_, _>>();
    let all =
        texts.iter().copied().chain(used.into_iter().flat_map(|(name, value)| [&**name, &**value]));
    digest(&all.map(str::as_bytes).collect::<Vec<_>>())
}

fn is_link(flag: &str) -> bool {
    flag == "--link" || flag.starts_with("--link=")
}

/// Buildah checks the content only of a bind mount from the context that states its type.
fn is_unchecked_mount(flag: &str) -> bool {
    let Some(options) = flag.strip_prefix("--mount=") else { return false };
    let kind = options.split(',').find_map(|option| option.strip_prefix("type="));
    !matches!(kind, Some("bind" | "cache" | "secret" | "ssh" | "tmpfs"))
        || options.contains("from=")
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = "ARG G=1\nFROM a AS b\nRUN cat << 'E'\nARG NO\nE\nARG A\nCOPY --link --chown=1 a b\n\
        RUN --mount=type=bind,source=a,target=/a --mount=type=cache,target=/c a\nARG B\nRUN --mount=from=c,target=/c a\n";

    fn markers(text: &str, args: &[(&str, &str)], mounted: &str) -> Vec<String> {
        let args = args.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        let marked = add_markers(text, &args, mounted).unwrap();
        marked.lines().filter(|line| line.starts_with(MARKER)).map(Into::into).collect()
    }

    #[test]
    fn each_marker_changes_with_what_it_covers() {
        let usual = markers(FILE, &[], "");
        let changed = |new: Vec<String>| {
            (0..usual.len()).filter(|&it| usual[it] != new[it]).collect::<Vec<_>>()
        };
        assert_eq!(usual.len(), 4);
        assert_eq!(changed(markers(FILE, &[("B", "2")], "")), [2, 3]);
        assert_eq!(changed(markers(&FILE.replace("G=1", "G=2"), &[], "")), [0, 2, 3]);
        assert_eq!(changed(markers(&FILE.replace("n=1", "n=2"), &[], "")), [1, 3]);
        assert_eq!(changed(markers(FILE, &[], "other")), [3]);
        assert_eq!(add_markers("FROM a\nONBUILD ARG A", &BTreeMap::new(), ""), None);
    }

    #[test]
    fn nothing_else_changes_but_for_link() {
        let marked = add_markers(FILE, &BTreeMap::new(), "").unwrap();
        let rest: String =
            marked.split_inclusive('\n').filter(|line| !line.starts_with(MARKER)).collect();
        assert_eq!(rest, FILE.replace("--link ", ""));
    }
}
