//! The operator's logins to registries, from a Docker config and its credential helpers.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use anyhow::{Context, Result};
use docker_credential::{CredentialRetrievalError, DockerCredential, get_credential_from_reader};
use sandboxd_oci::Credentials;

/// The name under which `docker login` keeps Docker Hub's.
const DOCKER_HUB: &str = "https://index.docker.io/v1/";
/// Registries that give out identity tokens take one as the password of this user.
const TOKEN_USER: &str = "00000000-0000-0000-0000-000000000000";

/// The file is read each time, so a new login needs no restart. Blocks while a helper runs.
pub fn find(config: &Path, registry: &str) -> Result<Option<Credentials>> {
    let file = File::open(config).with_context(|| format!("opening {}", config.display()))?;
    let server = if registry == "docker.io" { DOCKER_HUB } else { registry };
    match get_credential_from_reader(BufReader::new(file), server) {
        Ok(DockerCredential::UsernamePassword(username, password)) => {
            Ok(Some(Credentials { username, password }))
        }
        Ok(DockerCredential::IdentityToken(password)) => {
            Ok(Some(Credentials { username: TOKEN_USER.into(), password }))
        }
        Err(CredentialRetrievalError::NoCredentialConfigured) => Ok(None),
        Err(CredentialRetrievalError::HelperFailure { stdout, .. })
            if stdout.contains("credentials not found") =>
        {
            Ok(None)
        }
        Err(error) => Err(error.into()),
    }
}
