//! What a build needs to know of a Dockerfile. Buildah reads and runs it, in a guest.
//!
//! Buildah pulls nothing. When it comes to an image that it lacks, it stops and names that. The
//! daemon gets the image as for any sandbox, and starts a guest that also has its layers. So logins
//! stay on the host, and no image is copied.

mod buildah;
mod image_store;
mod markers;
mod output;
mod result;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use sandboxd_api::{check_variable, instructions};
use sandboxd_oci::{Credentials, registry_of};

pub use self::buildah::Buildah;
pub use self::image_store::ImageStore;
pub use self::markers::add_markers;
pub use self::output::{Missing, Output};
pub use self::result::{Built, Commands};
use crate::base::Base;

const MAX_BUILD_ARGS: usize = 1000;
const MAX_SECRETS: usize = 100;

pub struct Dockerfile {
    /// It has no byte order mark.
    pub text: String,
    /// The hash of an upload.
    pub context: Option<String>,
    /// Whether that has only the files that `text` names.
    pub is_context_partial: bool,
    /// The hash of an upload, by a name such as `oci-archive:image.tar`.
    pub archives: BTreeMap<String, String>,
    pub build_args: BTreeMap<String, String>,
    pub secrets: BTreeMap<String, Vec<u8>>,
    pub target: Option<String>,
    pub login: Option<Credentials>,
    /// The one that gets the login. The default is that of the first image.
    pub registry: Option<String>,
}

impl std::fmt::Debug for Dockerfile {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.debug_struct("Dockerfile").finish_non_exhaustive()
    }
}

impl Dockerfile {
    pub(crate) fn check(&self) -> Result<()> {
        ensure!(
            self.build_args.len() <= MAX_BUILD_ARGS,
            "a build has at most {MAX_BUILD_ARGS} arguments"
        );
        ensure!(self.secrets.len() <= MAX_SECRETS, "a build has at most {MAX_SECRETS} secrets");
        self.build_args.iter().try_for_each(|(name, value)| check_variable(name, value))?;
        for name in self.secrets.keys().chain(&self.target) {
            let is_plain = |sign: char| sign.is_ascii_alphanumeric() || "._-".contains(sign);
            ensure!(
                (1..=255).contains(&name.len()) && name.chars().all(is_plain),
                "a secret's id or a stage's name has only letters, digits, '.', '_' and '-', not {name:?}"
            );
        }
        ensure!(
            self.login.is_none()
                || self.registry.is_some()
                || (self.stage_images().len() == 1 && !self.text.contains("from=")),
            "the Dockerfile may name images of several registries; say which one the login is for \
             (--registry)"
        );
        Ok(())
    }

    /// The word after each FROM, as it is written. There is none if the file is unusual.
    fn stage_images(&self) -> Vec<String> {
        let stages =
            instructions(&self.text).into_iter().flatten().filter(|it| it.keyword == "FROM");
        stages.filter_map(|it| it.arguments.split_whitespace().next().map(Into::into)).collect()
    }

    /// The image that Buildah is sure to ask for first, if that is plain to see.
    pub(crate) fn first_image(&self) -> Option<String> {
        let [only] = self.stage_images().try_into().ok()?;
        (only != "scratch" && !only.contains(['$', '"', '\''])).then_some(only)
    }

    /// The word of a FROM that has a variable, if there is only one such word.
    pub(crate) fn only_variable_image(&self) -> Option<String> {
        let mut words = self.stage_images().into_iter().filter(|word| word.contains('$'));
        words.next().filter(|first| words.all(|other| other == *first))
    }

    /// What a name in the Dockerfile stands for. `first` is the first name that it has used.
    pub(crate) fn base(&self, name: &str, first: &str) -> Result<Base> {
        Ok(match name.split_once(':') {
            Some(("template", template)) => Base::Template(template.parse()?),
            Some(("oci-archive" | "docker-archive", _)) => {
                let upload = self.archives.get(name).with_context(|| {
                    format!("{name} was not uploaded; write its name in one piece, with no variable in it")
                })?;
                Base::Archive(upload.clone())
            }
            _ => {
                let wanted = self.registry.clone().or_else(|| registry_of(first).ok());
                let is_wanted = wanted
                    .zip(registry_of(name).ok())
                    .is_some_and(|(a, b)| a.eq_ignore_ascii_case(&b));
                Base::image(name, self.login.clone().filter(|_| is_wanted))
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(text: &str) -> Dockerfile {
        Dockerfile {
            text: text.into(),
            context: None,
            is_context_partial: false,
            archives: BTreeMap::new(),
            build_args: BTreeMap::new(),
            secrets: BTreeMap::new(),
            target: None,
            login: Some(Credentials { username: "me".into(), password: "secret".into() }),
            registry: None,
        }
    }

    #[test]
    fn the_images_of_stages_are_found_however_the_file_was_saved() {
        let text = "from a AS b\r\n  FROM --platform=$P \\\r\n  c:${V}\r\nRUN <<E\r\nfrom os import path\r\nE";
        assert_eq!(file(text).stage_images(), ["a", "c:${V}"]);
        assert_eq!(
            (file(text).first_image(), file(text).only_variable_image()),
            (None, Some("c:${V}".into()))
        );
        assert_eq!(file("FROM a:1\n").first_image(), Some("a:1".into()));
        assert_eq!(file("FROM $A\nFROM $B").only_variable_image(), None);
    }

    #[test]
    fn a_login_goes_to_one_registry() {
        let gets_login = |file: &Dockerfile, name| {
            matches!(file.base(name, "a.test/app").unwrap(), Base::Image(_, Some(_)))
        };
        let (one, two) = (file("FROM a.test/app"), file("FROM golang\nFROM a.test/app"));
        assert_eq!(
            ["a.test/other", "b.test/app", "uv"].map(|it| gets_login(&one, it)),
            [true, false, false]
        );
        assert!(one.check().is_ok() && two.check().is_err());
        assert!(file("FROM golang\nCOPY --from=a.test/app a b").check().is_err());
        let named = Dockerfile { registry: Some("B.test".into()), ..two };
        assert!(
            named.check().is_ok()
                && gets_login(&named, "b.test/a")
                && !gets_login(&named, "a.test/app")
        );
    }
}
