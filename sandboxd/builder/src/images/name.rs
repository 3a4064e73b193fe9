//! Decides whether what a create gives as its template may be pulled as an image. A mistyped or
//! deleted template must never start a stranger's image, with the create's variables in it.

use sandboxd_artifacts::{DEFAULT_TAG, Name};

/// How many slips of the hand a name may be from a template's, and still count as one.
const MAX_TYPOS: usize = 2;

#[derive(Debug, PartialEq)]
pub enum Form<'a> {
    /// It starts with a registry's host, or it has a digest or several slashes.
    Image {
        first: &'a str,
    },
    /// It is `name:tag`, which on Docker Hub is one of the official images.
    Either {
        name: &'a str,
    },
    Template,
}

pub fn form_of(text: &str) -> Form<'_> {
    let (first, rest) = text.split_once('/').unwrap_or(("", text));
    if first.contains(['.', ':']) || first == "localhost" || rest.contains(['/', '@']) {
        return Form::Image { first };
    }
    let is_tagged = text.parse::<Name>().is_ok_and(|it| it.tag() != DEFAULT_TAG);
    match text.split_once(':') {
        Some((name, _)) if is_tagged && first.is_empty() => Form::Either { name },
        _ => Form::Template,
    }
}

/// A short name has room for fewer typos: `bash` is one letter from `base`, and `node` from `code`.
pub fn resembles(name: &str, template: &str) -> bool {
    let typos = (template.len() / 5).min(MAX_TYPOS);
    strsim::damerau_levenshtein(&name.to_ascii_lowercase(), template) <= typos
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_tag_a_host_or_a_digest_makes_a_name_an_images() {
        for text in ["ubuntu", "ubuntu:default", "acme/agent", "acme/agent:v1", "a b:c", ""] {
            assert_eq!(form_of(text), Form::Template, "{text}");
        }
        for text in ["ghcr.io/a", "localhost:5000/a:1", "localhost/a", "a/b/c", "a@sha256:0"] {
            assert!(matches!(form_of(text), Form::Image { .. }), "{text}");
        }
        assert_eq!(form_of("python:3.13-slim"), Form::Either { name: "python" });
        assert!(resembles("Pyhton", "python") && resembles("my-agnet1", "my-agent-1"));
        assert!(!resembles("bash", "base"));
    }
}
