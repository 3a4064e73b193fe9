//! What a build is asked to do.

use sandboxd_common::Error;
use serde::Serialize;

use crate::base::Base;
use crate::dockerfile::Dockerfile;

const MAX_STEPS: usize = 1000;

#[derive(Debug)]
pub struct Plan {
    pub parent: Parent,
    /// Each with whether it must run even if it is cached.
    pub steps: Vec<(Step, bool)>,
    pub force: bool,
    pub start: Option<String>,
    pub ready: Option<String>,
    /// Until they are told otherwise, steps run as root in `/`, and not as `user` at home.
    pub docker_defaults: bool,
    /// Whether all in `/home/user` belongs to `user` in the end, as on E2B.
    pub gives_home_to_user: bool,
    /// With none, it is as in the parent.
    pub systemd: Option<bool>,
}

#[derive(Debug)]
pub enum Parent {
    Files(Base),
    Dockerfile(Box<Dockerfile>),
}

#[derive(Clone, Debug, Serialize)]
pub enum Step {
    Run {
        command: String,
        user: Option<String>,
    },
    Copy {
        source: String,
        destination: String,
        owner: Option<String>,
        mode: Option<u32>,
        upload: String,
    },
    Env(Vec<(String, String)>),
    /// Variables for later steps and for the start command, which sandboxes don't get.
    BuildEnv(Vec<(String, String)>),
    /// Variables for later steps, which sandboxes don't get.
    Arg(Vec<(String, String)>),
    Workdir(String),
    User(String),
}

impl Plan {
    pub(crate) fn check(&self) -> Result<(), Error> {
        if self.steps.len() > MAX_STEPS {
            return Err(Error::Invalid(format!("a build has at most {MAX_STEPS} steps")));
        }
        match &self.parent {
            Parent::Dockerfile(file) => {
                file.check().map_err(|why| Error::Invalid(format!("{why:#}")))
            }
            Parent::Files(_) => Ok(()),
        }
    }
}

impl std::fmt::Display for Step {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        // Values may be secrets.
        let names = |pairs: &[(String, String)]| {
            pairs.iter().map(|pair| pair.0.as_str()).collect::<Vec<_>>().join(" ")
        };
        match self {
            Self::Run { command, .. } => write!(out, "RUN {command}"),
            Self::Copy { source, destination, .. } => write!(out, "COPY {source} {destination}"),
            Self::Env(pairs) | Self::BuildEnv(pairs) => write!(out, "ENV {}", names(pairs)),
            Self::Arg(pairs) => write!(out, "ARG {}", names(pairs)),
            Self::Workdir(folder) => write!(out, "WORKDIR {folder}"),
            Self::User(user) => write!(out, "USER {user}"),
        }
    }
}
