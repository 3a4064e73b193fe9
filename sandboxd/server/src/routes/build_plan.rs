//! Checks the body that starts a build, and turns it into a plan for the builder.

use data_encoding::BASE64;
use sandboxd_api::{BuildPlan, BuildStep};
use sandboxd_builder::{Base, Dockerfile, Parent, Plan, Step};
use sandboxd_oci::Credentials;

use crate::error::{ApiError, refuse_unknown};

/// E2B's clients promise that the variables of an ENV step last only as long as the build, so
/// people put tokens in them. For all other clients, ENV means what it does in a Dockerfile.
pub fn parse(plan: BuildPlan, is_e2b: bool) -> Result<Plan, ApiError> {
    refuse_unknown(&plan.unknown, "")?;
    let given = |text: Option<String>| text.filter(|text| !text.trim().is_empty());
    let credentials = plan.from_image_registry.map(super::images::credentials).transpose()?;
    let named = (given(plan.from_image), given(plan.from_template), given(plan.from_archive));
    let parent = match (named, plan.from_dockerfile) {
        ((Some(image), None, None), None) => Parent::Files(Base::image(&image, credentials)),
        ((None, Some(template), None), None) => Parent::Files(Base::Template(template.parse()?)),
        ((None, None, Some(hash)), None) => Parent::Files(Base::Archive(hash)),
        ((None, None, None), Some(file)) => {
            Parent::Dockerfile(parse_dockerfile(file, credentials)?.into())
        }
        _ => {
            let why =
                "a build needs one of fromImage, fromTemplate, fromArchive and fromDockerfile";
            return Err(ApiError::bad_request(why));
        }
    };
    let steps = plan.steps.into_iter().flatten().enumerate().map(|(index, step)| {
        let is_forced = step.force == Some(true);
        parse_step(step, is_e2b)
            .map(|step| (step, is_forced))
            .map_err(|why| ApiError::bad_request(format!("step {}: {why}", index + 1)))
    });
    Ok(Plan {
        parent,
        steps: steps.collect::<Result<_, _>>()?,
        force: plan.force == Some(true),
        start: given(plan.start_cmd),
        ready: given(plan.ready_cmd),
        docker_defaults: plan.docker_defaults == Some(true),
        gives_home_to_user: is_e2b,
        systemd: plan.systemd,
    })
}

fn parse_dockerfile(
    file: sandboxd_api::Dockerfile,
    login: Option<Credentials>,
) -> Result<Dockerfile, ApiError> {
    refuse_unknown(&file.unknown, "fromDockerfile.")?;
    let decode = |(id, text): (String, String)| match BASE64.decode(text.as_bytes()) {
        Ok(bytes) => Ok((id, bytes)),
        Err(_) => Err(ApiError::bad_request(format!("the secret {id:?} is not in base64"))),
    };
    Ok(Dockerfile {
        text: file.text.trim_start_matches('\u{feff}').into(),
        context: file.context,
        is_context_partial: file.is_context_partial == Some(true),
        archives: file.archives.unwrap_or_default(),
        build_args: file.build_args.unwrap_or_default(),
        secrets: file.secrets.into_iter().flatten().map(decode).collect::<Result<_, _>>()?,
        target: file.target,
        login,
        registry: file.registry,
    })
}

fn parse_step(step: BuildStep, is_e2b: bool) -> Result<Step, String> {
    let (kind, args) = (step.r#type.to_ascii_uppercase(), step.args.unwrap_or_default());
    let optional = |index: usize| args.get(index).filter(|text| !text.is_empty()).cloned();
    let pairs =
        || args.as_chunks().0.iter().map(|[name, value]| (name.clone(), value.clone())).collect();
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
                upload: step.files_hash.ok_or("COPY needs a filesHash")?,
            }
        }
        ("ENV", count) if count % 2 == 0 && is_e2b => Step::BuildEnv(pairs()),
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
