//! What each step of a build comes to: a change to its scope, work for its VM, or both.

use anyhow::{Result, ensure};
use guest_protocol::Copy;
use sandboxd_snapshot::Defaults;
use serde::Serialize;

use crate::plan::Step;
use crate::scope::{Scope, as_root};

const ADD_ACCOUNT: &str = concat!(include_str!("account.sh"), "set -e; add_account \"$1\"");

/// Work that needs a VM. All that decides its result is in here, so it is also the cache's key.
#[derive(Debug, Serialize)]
pub enum Work {
    Bash {
        defaults: Defaults,
        text: String,
    },
    /// One of our own scripts.
    Shell {
        defaults: Defaults,
        text: String,
        argument: String,
    },
    Copy {
        copy: Copy,
        upload: Option<String>,
    },
}

impl Work {
    pub fn as_root(text: &str, argument: String) -> Self {
        Self::Shell { defaults: as_root(), text: text.into(), argument }
    }

    /// There is no work for a number, or for an account that every template has.
    pub fn add_account(user: &str) -> Result<Option<Self>> {
        ensure!(
            user.splitn(2, ':').all(is_account),
            "'{user}' is not a user, or a user, a colon and a group"
        );
        let name = user.split(':').next().unwrap_or_default();
        let may_be_new = !["root", "user"].contains(&name) && name.parse::<u32>().is_err();
        Ok(may_be_new.then(|| Self::as_root(ADD_ACCOUNT, name.into())))
    }

    pub fn of(step: &Step, scope: &mut Scope) -> Result<Option<Self>> {
        let mut defaults = scope.for_steps();
        Ok(match step {
            Step::Run { command, user } => {
                defaults.user = user.clone().unwrap_or(defaults.user);
                Some(Self::Bash { defaults, text: command.clone() })
            }
            Step::Copy { source, destination, owner, mode, upload } => {
                let owner =
                    owner.as_deref().map_or(Ok(defaults.user), |owner| scope.expand(owner))?;
                let copy = Copy {
                    source: source.clone(),
                    destination: scope.path(destination)?,
                    owner,
                    mode: *mode,
                };
                Some(Self::Copy { copy, upload: Some(upload.clone()) })
            }
            Step::Env(pairs) => {
                let values = scope.evaluate(pairs)?;
                scope.build_env.retain(|name, _| pairs.iter().all(|pair| pair.0 != *name));
                scope.env.extend(values);
                None
            }
            Step::BuildEnv(pairs) => {
                let values = scope.evaluate(pairs)?;
                scope.build_env.extend(values);
                None
            }
            Step::Arg(pairs) => {
                let values = scope.evaluate(pairs)?;
                scope.args.extend(values);
                None
            }
            Step::Workdir(text) => {
                let destination = scope.path(text)?;
                scope.workdir = Some(format!("/{}", destination.trim_matches('/')));
                let copy =
                    Copy { source: ".".into(), destination, owner: defaults.user, mode: None };
                (copy.destination != "/").then_some(Self::Copy { copy, upload: None })
            }
            Step::User(text) => {
                let user = scope.expand(text)?;
                Self::add_account(scope.user.insert(user))?
            }
        })
    }
}

fn is_account(name: &str) -> bool {
    name.starts_with(|first| first != '-' && first != '.')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}
