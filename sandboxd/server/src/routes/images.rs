//! Images that sandboxes start from with no build.

use std::sync::Arc;

use axum::Json;
use sandboxd_api::{NewPull, NewSandbox, Pull, RegistryLogin};
use sandboxd_artifacts::LoadedTemplate;
use sandboxd_builder::ImageName;
use sandboxd_oci::Credentials;
use sandboxd_scheduler::Create;
use sandboxd_store::TeamId;
use sandboxd_templates::Resize;

use crate::error::ApiError;
use crate::extract::{Object, Shared, Team};
use crate::reply::{Empty, NoContent, Result};

pub async fn pull(
    app: Shared,
    Team(team): Team,
    Object(body): Object<NewPull>,
) -> Result<NoContent> {
    let login = body.image_registry.map(credentials).transpose()?;
    let image =
        ImageName { team, name: body.image.trim().into(), login, stands_for_template: false };
    app.images.template(&image, Resize::default(), Vec::new()).await?;
    Ok(Empty)
}

pub async fn list_pulls(app: Shared, Team(team): Team) -> Result<Json<Vec<Pull>>> {
    let view = |(image, (done_bytes, total_bytes))| Pull { image, done_bytes, total_bytes };
    Ok(Json(app.images.pulls(&team).into_iter().map(view).collect()))
}

/// The image that a create asks for, unless that is a template or a snapshot.
pub async fn asked_for(
    app: &Shared,
    team: &TeamId,
    body: &NewSandbox,
) -> Result<Option<ImageName>> {
    let login = body.image_registry.clone().map(credentials).transpose()?;
    let name = match (body.template_id.trim(), &body.image) {
        ("", Some(image)) => image.trim(),
        ("", None) | (_, Some(_)) => {
            return Err(ApiError::bad_request("a create needs one of templateID and image"));
        }
        (name, None) if app.images.is_image(team, name).await? => name,
        _ if login.is_some() => return Err(ApiError::bad_request("imageRegistry needs an image")),
        _ => return Ok(None),
    };
    Ok(Some(ImageName {
        team: team.clone(),
        name: name.into(),
        login,
        stands_for_template: body.image.is_none(),
    }))
}

/// Only the node that mounts a dataset knows its path, so such a create converts the image here.
pub async fn template(
    app: &Shared,
    image: &ImageName,
    request: &Create,
) -> Result<Arc<LoadedTemplate>> {
    if let Some(node) = app.node.as_ref().filter(|_| request.datasets.is_empty())
        && let Some(id) = node.ask_for_image(image, request.size).await?
        && let Some(template) = app.templates.of_remote_image(&id).await?
    {
        return Ok(template);
    }
    Ok(app.images.template_promptly(image, request.size, request.datasets.clone()).await?)
}

pub fn credentials(login: RegistryLogin) -> Result<Credentials> {
    match login {
        RegistryLogin::Password { username, password } => Ok(Credentials { username, password }),
        RegistryLogin::Gcp { service_account_json } => {
            Ok(Credentials { username: "_json_key".into(), password: service_account_json })
        }
        RegistryLogin::Aws => Err(ApiError::unsupported(
            "AWS keys for a registry (pass the user AWS and the output of `aws ecr \
             get-login-password`)",
        )),
    }
}
