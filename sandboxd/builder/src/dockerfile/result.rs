//! The config of the image that Buildah has built, and what a template takes from it.

use std::path::Path;

use anyhow::{Context, Result};
use sandboxd_api::check_variable;
use sandboxd_oci::{Digest, Settings};
use serde::Deserialize;

use super::markers::MARKER;
use crate::base::BaseFiles;
use crate::images::defaults_of;
use crate::scope::assignments;

/// How the history starts the entry of an instruction other than RUN.
const INSTRUCTION: &str = "/bin/sh -c #(nop) ";
const WITHOUT_EFFECT: [&str; 5] = ["EXPOSE", "LABEL", "MAINTAINER", "STOPSIGNAL", "VOLUME"];

/// A template's start and ready commands.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Commands {
    pub start: Option<String>,
    pub ready: Option<String>,
}

#[derive(Debug, Deserialize)]
pub struct Built {
    config: Config,
    rootfs: RootFs,
    /// That of an image which it starts from is empty.
    history: Option<Vec<HistoryEntry>>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Config {
    #[serde(flatten)]
    settings: Settings,
    cmd: Option<Vec<String>>,
    healthcheck: Option<Healthcheck>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Healthcheck {
    test: Option<Vec<String>>,
}

#[derive(Debug, Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<Digest>>,
}

#[derive(Debug, Deserialize)]
struct HistoryEntry {
    created_by: Option<String>,
}

impl Built {
    pub fn parse(json: &[u8]) -> Result<Self> {
        let built: Self =
            serde_json::from_slice(json).context("reading the built image's config")?;
        let env = defaults_of(&built.config.settings).env;
        env.iter().try_for_each(|(name, value)| check_variable(name, value))?;
        Ok(built)
    }

    pub fn diff_ids(&self) -> &[Digest] {
        self.rootfs.diff_ids.as_deref().unwrap_or_default()
    }

    /// The template's files, which are those of `base` and then `own`.
    pub fn files(
        &self,
        base: Option<&BaseFiles>,
        own: sandboxd_templates::ImageFiles,
    ) -> BaseFiles {
        let mut settings = self.config.settings.clone();
        let mut recipe = base.and_then(|base| base.recipe.clone());
        match (&mut recipe, base) {
            (Some(recipe), Some(base)) => {
                // A template's build variables stay what they are, unless the Dockerfile sets them.
                let (mut env, inherited) =
                    (defaults_of(&settings).env, defaults_of(&base.settings).env);
                recipe.env.retain(|name, value| env.get(name) == Some(value));
                env.retain(|name, _| !recipe.env.contains_key(name));
                env.extend(inherited.into_iter().filter(|(name, _)| recipe.env.contains_key(name)));
                settings.env = Some(assignments(&env));
            }
            _ => {
                // The account `user` could not write in the working folder.
                let defaults = defaults_of(&settings);
                if defaults.user.is_empty() && defaults.workdir.is_some_and(|it| !suits_user(&it)) {
                    settings.user = Some("root".into());
                }
            }
        }
        let (mut layers, id) =
            base.map(|it| (it.layers.clone(), it.id.clone())).unwrap_or_default();
        let id = if own.layers.is_empty() {
            id
        } else {
            guest_image::digest(&[id.as_bytes(), own.id.as_bytes()])
        };
        layers.extend(own.layers);
        BaseFiles { layers, id, settings, recipe }
    }

    /// As in Docker, but there is a start command only if the Dockerfile has ENTRYPOINT or CMD.
    /// An image's own is often a shell, or a server that needs settings.
    pub fn commands(&self) -> Result<Commands> {
        let Config { settings, cmd, healthcheck } = &self.config;
        let usual = ["/bin/sh", "-c"].map(String::from);
        let in_shell =
            |script: &[String]| [settings.shell.as_deref().unwrap_or(&usual), script].concat();
        // Buildah ignores SHELL for these two.
        let words_of = |name: &str, words: &Option<Vec<String>>| {
            let words = words.clone().unwrap_or_default();
            let is_script = self.last(name).is_some_and(|arguments| !is_json_list(arguments));
            words.strip_prefix(&usual).filter(|_| is_script).map_or_else(|| words.clone(), in_shell)
        };
        let words = [words_of("ENTRYPOINT", &settings.entrypoint), words_of("CMD", cmd)].concat();
        let has_start = !words.is_empty() && self.last("ENTRYPOINT").or(self.last("CMD")).is_some();
        let test = healthcheck.as_ref().and_then(|check| check.test.as_deref()?.split_first());
        Ok(Commands {
            start: has_start.then(|| exec(&words)).transpose()?,
            ready: match test {
                Some((kind, words)) if kind == "CMD" => Some(exec(words)?),
                Some((kind, script)) if kind == "CMD-SHELL" => Some(exec(&in_shell(script))?),
                _ => None,
            },
        })
    }

    /// The instructions that it has used, and that mean nothing to a sandbox.
    pub fn ignored_instructions(&self) -> Vec<&'static str> {
        WITHOUT_EFFECT.into_iter().filter(|name| self.last(name).is_some()).collect()
    }

    /// The arguments of the Dockerfile's last instruction of this name.
    fn last(&self, name: &str) -> Option<&str> {
        self.history.iter().flatten().rev().find_map(|entry| {
            let line = entry.created_by.as_ref()?.strip_prefix(INSTRUCTION)?.trim();
            let (word, arguments) = line.split_once(char::is_whitespace)?;
            (word.eq_ignore_ascii_case(name) && !line.starts_with(MARKER)).then_some(arguments)
        })
    }
}

/// Many images have `/` only because they set no folder. The others are given to `user`.
fn suits_user(workdir: &str) -> bool {
    let workdir = Path::new(workdir);
    ["/", "/code", "/tmp"].iter().any(|it| workdir == Path::new(it))
        || workdir.starts_with("/home/user")
}

fn is_json_list(text: &str) -> bool {
    serde_json::from_str::<Vec<String>>(text).is_ok()
}

fn exec(words: &[String]) -> Result<String> {
    Ok(format!("exec {}", shlex::try_join(words.iter().map(String::as_str))?))
}
