//! The body that starts a build.

use sandboxd_engine::{Parent, Plan, Step};
use sandboxd_oci::Credentials;
use serde::Deserialize;

use super::ApiError;
use super::unbuilt::Others;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PlanRequest {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<Registry>,
    force: Option<bool>,
    steps: Option<Vec<StepRequest>>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
    /// These two are ours.
    from_archive: Option<String>,
    docker_defaults: Option<bool>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase", rename_all_fields = "camelCase")]
enum Registry {
    #[serde(rename = "registry")]
    Plain {
        username: String,
        password: String,
    },
    Gcp {
        service_account_json: String,
    },
    Aws {},
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct StepRequest {
    r#type: String,
    args: Option<Vec<String>>,
    files_hash: Option<String>,
    force: Option<bool>,
}

impl PlanRequest {
    pub fn into_plan(self) -> Result<Plan, ApiError> {
        self.others.refuse_any_in_use("")?;
        let given = |text: Option<String>| text.filter(|text| !text.trim().is_empty());
        let credentials = match self.from_image_registry {
            None => None,
            Some(Registry::Plain { username, password }) => {
                Some(Credentials { username, password })
            }
            Some(Registry::Gcp { service_account_json }) => {
                Some(Credentials { username: "_json_key".into(), password: service_account_json })
            }
            Some(Registry::Aws {}) => {
                return Err(ApiError::unsupported(
                    "AWS keys for a registry (pass the user AWS and the output of `aws ecr \
                     get-login-password`)",
                ));
            }
        };
        let parent =
            match (given(self.from_image), given(self.from_template), given(self.from_archive)) {
                (Some(image), None, None) => Parent::image(&image, credentials),
                (None, Some(template), None) => Parent::Template(template.parse()?),
                (None, None, Some(hash)) => Parent::Archive(hash),
                _ => {
                    return Err(ApiError::bad_request(
                        "a build needs one of fromImage and fromTemplate",
                    ));
                }
            };
        let steps = self.steps.into_iter().flatten().enumerate().map(|(index, step)| {
            let is_forced = step.force == Some(true);
            step.parse()
                .map(|step| (step, is_forced))
                .map_err(|why| ApiError::bad_request(format!("step {}: {why}", index + 1)))
        });
        Ok(Plan {
            parent,
            steps: steps.collect::<Result<_, _>>()?,
            force: self.force == Some(true),
            start: given(self.start_cmd),
            ready: given(self.ready_cmd),
            docker_defaults: self.docker_defaults == Some(true),
        })
    }
}

impl StepRequest {
    fn parse(self) -> Result<Step, String> {
        let (kind, args) = (self.r#type.to_ascii_uppercase(), self.args.unwrap_or_default());
        let optional = |index: usize| args.get(index).filter(|text| !text.is_empty()).cloned();
        let pairs = || {
            args.as_chunks().0.iter().map(|[name, value]| (name.clone(), value.clone())).collect()
        };
        Ok(match (&*kind, args.len()) {
            ("RUN", 1..=2) => Step::Run { command: args[0].clone(), user: optional(1) },
            ("COPY" | "ADD", 2..=4) => {
                let octal = |text: String| {
                    u32::from_str_radix(&text, 8)
                        .ok()
                        .filter(|&mode| mode <= 0o7777)
                        .ok_or(format!("'{text}' is not an octal mode"))
                };
                Step::Copy {
                    source: args[0].clone(),
                    destination: args[1].clone(),
                    owner: optional(2),
                    mode: optional(3).map(octal).transpose()?,
                    upload: self.files_hash.ok_or("COPY needs a filesHash")?,
                }
            }
            ("ENV", count) if count % 2 == 0 => Step::Env(pairs()),
            ("ARG", count) if count % 2 == 0 => Step::Arg(pairs()),
            ("WORKDIR", 1) => Step::Workdir(args[0].clone()),
            ("USER", 1) => Step::User(args[0].clone()),
            ("RUN" | "COPY" | "ADD" | "ENV" | "ARG" | "WORKDIR" | "USER", count) => {
                return Err(format!("{kind} does not take {count} arguments"));
            }
            _ => {
                return Err(format!(
                    "there is no step {kind}; there are RUN, COPY, ENV, ARG, WORKDIR and USER"
                ));
            }
        })
    }
}
