//! The user, the folder and the variables that a build's steps have set so far.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use guest_protocol::DEFAULT_PATH;
use sandboxd_api::{check_variable, expand};
use sandboxd_snapshot::Defaults;

pub const USUAL_USER: &str = "user";
const MAX_ENVIRONMENT_BYTES: usize = 1 << 20;
const MAX_VARIABLES: usize = 2000;

#[derive(Clone, Debug, Default)]
pub struct Scope {
    pub docker_defaults: bool,
    pub user: Option<String>,
    pub workdir: Option<String>,
    pub env: BTreeMap<String, String>,
    /// These take precedence over `env`, but sandboxes don't get them.
    pub build_env: BTreeMap<String, String>,
    pub args: BTreeMap<String, String>,
}

impl Scope {
    pub fn for_sandboxes(&self) -> Defaults {
        Defaults {
            user: self.user.as_deref().unwrap_or(USUAL_USER).into(),
            workdir: self.workdir.clone(),
            env: self.env.clone(),
        }
    }

    fn step_user(&self) -> &str {
        self.user.as_deref().unwrap_or(if self.docker_defaults { "root" } else { USUAL_USER })
    }

    pub fn for_steps(&self) -> Defaults {
        let workdir = self.docker_defaults.then(|| "/".into());
        Defaults {
            user: self.step_user().into(),
            workdir: self.workdir.clone().or(workdir),
            env: self.variables().map(|(name, value)| (name.clone(), value.clone())).collect(),
        }
    }

    /// Of several with one name, the last counts.
    fn variables(&self) -> impl Iterator<Item = (&String, &String)> {
        self.args.iter().chain(&self.env).chain(&self.build_env)
    }

    pub fn expand(&self, text: &str) -> Result<String> {
        let find = |name: &str| [&self.build_env, &self.env, &self.args].map(|it| it.get(name));
        let value_of = |name: &str| match (find(name).into_iter().flatten().next(), name) {
            (Some(value), _) => Some(value.clone()),
            (None, "PATH") => Some(DEFAULT_PATH.into()),
            (None, "USER") => Some(self.step_user().into()),
            (None, "HOME") => Some(home(self.step_user())),
            (None, _) => None,
        };
        Ok(expand(text, &value_of)?)
    }

    /// As in a Dockerfile, no value sees another of the same step.
    pub fn evaluate(&self, pairs: &[(String, String)]) -> Result<Vec<(String, String)>> {
        let count = self.variables().count() + pairs.len();
        ensure!(count <= MAX_VARIABLES, "a build has at most {MAX_VARIABLES} variables");
        let mut bytes: usize = self.variables().map(|(name, value)| name.len() + value.len()).sum();
        let evaluate = |(name, text): &(String, String)| {
            let value = self.expand(text)?;
            bytes += name.len() + value.len();
            check_variable(name, &value)?;
            ensure!(
                bytes <= MAX_ENVIRONMENT_BYTES,
                "the variables have over {} KiB together",
                MAX_ENVIRONMENT_BYTES >> 10
            );
            Ok((name.clone(), value))
        };
        pairs.iter().map(evaluate).collect()
    }

    /// Makes it absolute. `.` and a slash at the end both say that it is a folder.
    pub fn path(&self, text: &str) -> Result<String> {
        let (text, Defaults { user, workdir, .. }) = (self.expand(text)?, self.for_steps());
        let whole =
            match text.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/')) {
                Some(rest) => home(&user) + rest,
                None if text.starts_with('/') => text,
                None => format!("{}/{text}", workdir.unwrap_or_else(|| home(&user))),
            };
        let mut parts = Vec::new();
        for part in whole.split('/').filter(|part| !["", "."].contains(part)) {
            if part == ".." {
                parts.pop();
            } else {
                parts.push(part);
            }
        }
        parts.extend(["/", "/.", "/.."].iter().any(|end| whole.ends_with(end)).then_some(""));
        Ok(format!("/{}", parts.join("/")))
    }
}

/// For our own scripts.
pub fn as_root() -> Defaults {
    Defaults { user: "0:0".into(), workdir: Some("/".into()), env: Default::default() }
}

/// Each as `NAME=value`.
pub fn assignments(variables: &BTreeMap<String, String>) -> Vec<String> {
    variables.iter().map(|(name, value)| format!("{name}={value}")).collect()
}

/// Where our own accounts have it.
fn home(user: &str) -> String {
    match user.split(':').next().unwrap_or(user) {
        "root" | "0" => "/root".into(),
        name => format!("/home/{name}"),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn scope() -> Scope {
        let env = [("A", "1"), ("EMPTY", ""), ("D", "$A")]
            .map(|(name, value)| (name.into(), value.into()));
        Scope { env: env.into(), workdir: Some("/app".into()), ..Scope::default() }
    }

    #[test]
    fn variables_expand_as_in_a_dockerfile() {
        for (text, expanded) in [
            ("$A/${A}x$B.$D", "1/1x.$A"),
            ("${B:-${A}2}${EMPTY:-3}${EMPTY-4}", "123"),
            ("${A:+yes}${B:+no}${EMPTY+!}", "yes!"),
            (r"\$A $ $1 $(id) `id` a\b }", r"$A $ $1 $(id) `id` a\b }"),
            ("$HOME", "/home/user"),
        ] {
            assert_eq!(scope().expand(text).unwrap(), expanded, "{text}");
        }
        for text in ["${A", "${A#x}", "${A:-x", &"${A:-".repeat(99)] {
            assert!(scope().expand(text).is_err(), "{text}");
        }
    }

    #[test]
    fn variables_cannot_grow_without_end() {
        let many = vec![("A".to_owned(), String::new()); MAX_VARIABLES];
        assert!(scope().evaluate(&many).unwrap_err().to_string().contains("2000 variables"));
        assert!(scope().expand(&"$PATH".repeat(9999)).unwrap_err().to_string().contains("128 KiB"));
        let with_its_name = [("NAME".to_owned(), "x".repeat((128 << 10) - 2))];
        assert!(scope().evaluate(&with_its_name).unwrap_err().to_string().contains("128 KiB"));
    }

    #[test]
    fn paths_keep_the_sign_of_a_folder() {
        for (text, path) in [
            (".", "/app/"),
            ("a/../b", "/app/b"),
            ("/", "/"),
            ("../../x/", "/x/"),
            ("~/$A", "/home/user/1"),
        ] {
            assert_eq!(scope().path(text).unwrap(), path, "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_text_can_be_escaped(text in r"[$\\{}:+Aé-]{0,12}") {
            let _ = scope().expand(&text);
            prop_assert_eq!(scope().expand(&text.replace('$', r"\$")).unwrap(), text);
        }
    }
}
