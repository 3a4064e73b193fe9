//! `.dockerignore`, by the rules of Docker's `moby/patternmatcher`. They are not those of git, nor
//! of a shell.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use regex::bytes::Regex;

#[derive(Debug)]
pub struct Ignore {
    /// Each with whether it is an exception. The last that matches decides.
    rules: Vec<(Regex, bool)>,
}

impl Ignore {
    pub fn parse(text: &str) -> Result<Self> {
        let mut rules = Vec::new();
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
            if line.starts_with('#') || line.trim().is_empty() {
                continue;
            }
            let exception = line.trim().strip_prefix('!');
            let pattern = compile(exception.unwrap_or(line).trim());
            let pattern = pattern
                .with_context(|| format!("line {number}: '{}' is no pattern", line.trim()))?;
            rules.push((pattern, exception.is_some()));
        }
        Ok(Self { rules })
    }

    pub fn has_exceptions(&self) -> bool {
        self.rules.iter().any(|rule| rule.1)
    }

    /// `path` is relative. A rule for a folder covers all that is in it.
    pub fn keeps(&self, path: &Path) -> bool {
        let names =
            || path.ancestors().map(|it| it.as_os_str().as_bytes()).filter(|it| !it.is_empty());
        let last = self.rules.iter().rfind(|rule| names().any(|name| rule.0.is_match(name)));
        last.is_none_or(|rule| rule.1)
    }
}

fn compile(pattern: &str) -> Result<Regex> {
    ensure!(!pattern.is_empty(), "it is empty");
    let pattern = clean(pattern);
    // Only before plain text does a leading `**` also stand for the start of a name.
    let is_plain = |end: &&str| !end.starts_with('/') && !end.contains(['*', '?', '[', ']', '\\']);
    if let Some(end) = pattern.strip_prefix("**").filter(is_plain) {
        return Ok(Regex::new(&format!("{}$", regex::escape(end)))?);
    }
    // A file's name need not be UTF-8.
    let (mut regex, mut rest, mut is_in_class) = (String::new(), pattern.chars().peekable(), false);
    while let Some(sign) = rest.next() {
        is_in_class = (is_in_class || sign == '[') && sign != ']';
        match sign {
            '*' if rest.next_if_eq(&'*').is_some() => {
                rest.next_if_eq(&'/');
                regex += if rest.peek().is_none() { "(?s-u:.*)" } else { "(?s-u:.*/)?" };
            }
            '*' => regex += "(?-u:[^/]*)",
            '?' => regex += "[^/]",
            '\\' => regex += &regex::escape(&rest.next().context("it ends with \\")?.to_string()),
            '[' | ']' => regex.push(sign),
            '^' | '-' if is_in_class => regex.push(sign),
            _ => regex += &regex::escape(&sign.to_string()),
        }
    }
    Ok(Regex::new(&format!("^{regex}$"))?)
}

/// Resolves `.` and `..` by their names, and drops the slashes at both ends.
fn clean(pattern: &str) -> String {
    let mut parts = Vec::new();
    for part in pattern.split('/') {
        match part {
            "" | "." => {}
            ".." if parts.last().is_some_and(|last| *last != "..") => drop(parts.pop()),
            ".." if pattern.starts_with('/') => {}
            _ => parts.push(part),
        }
    }
    parts.join("/")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_mean_what_they_do_to_docker() {
        for (text, ignored, kept) in [
            ("**.env", "a/b/prod.env", "a/envs"),
            ("**/*.key", "a.key", "a.keys"),
            ("*.key", "a.key", "a/b.key"),
            ("secret**", "secrets/a/b", "a/secret"),
            ("a**b", "a/x/b", "axb"),
            ("a/**", "a/b/c", "a"),
            ("x/../token", "token", "x/token"),
            ("/./logs//", "logs/a", "a/logs"),
            ("{a,b}", "{a,b}", "a"),
            ("[^a-c].txt", "d.txt", "b.txt"),
            ("[!a].txt", "!.txt", "b.txt"),
            (r"\*", "*", "a"),
            ("#a\n #b", "#b", "#a"),
            ("\u{feff}logs\r\n! logs/keep\r\n", "logs/drop", "logs/keep/a"),
            ("*\n!src\nsrc/*.pem", "src/a.pem", "src/a.rs"),
        ] {
            let rules = Ignore::parse(text).unwrap();
            assert_eq!([ignored, kept].map(|it| rules.keeps(it.as_ref())), [false, true], "{text}");
        }
        for text in ["a\n!", "a\n[b", "a\nb\\"] {
            assert!(Ignore::parse(text).unwrap_err().to_string().starts_with("line 2"), "{text}");
        }
    }
}
