//! What makes one clone of a template differ from the others.

use std::collections::BTreeMap;
use std::time::SystemTime;

use anyhow::Result;
use sandboxd_snapshot::Defaults;
use sandboxd_store::{SandboxRecord, random_bytes, random_hex};

use crate::trust;

#[derive(Clone, Debug)]
pub struct Identity {
    hostname: String,
    pub(crate) access_token: Option<String>,
    env: BTreeMap<String, String>,
    /// The template's variables take precedence over these.
    fallback_env: BTreeMap<String, String>,
    /// Why the guest has booted, if its last VM was lost. It goes to the sandbox's log.
    boot_reason: Option<String>,
    /// Whether the guest only serves the files of a paused sandbox.
    pub is_for_reading: bool,
    pub mounts: Vec<guest_protocol::Mount>,
}

impl Identity {
    pub fn of_sandbox(record: &SandboxRecord, boot_reason: Option<&str>) -> Self {
        let ours = [
            ("E2B_SANDBOX", "true"),
            (guest_protocol::SANDBOX_ID_VARIABLE, &*record.id),
            ("E2B_TEMPLATE_ID", &record.template_id),
        ];
        let mut env = common_env();
        env.extend(ours.map(|(name, value)| (name.to_owned(), value.to_owned())));
        env.extend(trust::placeholder_variables(record));
        env.extend(record.spec.env.clone());
        Self {
            hostname: record.id.clone(),
            access_token: record.access_token.clone(),
            env,
            fallback_env: trust::bundle_variables(record),
            boot_reason: boot_reason.map(Into::into),
            is_for_reading: false,
            mounts: Vec::new(),
        }
    }

    /// For a guest that no user has.
    pub fn random() -> Self {
        Self {
            hostname: random_hex::<8>(),
            access_token: Some(random_hex::<32>()),
            env: common_env(),
            fallback_env: BTreeMap::new(),
            boot_reason: None,
            is_for_reading: false,
            mounts: Vec::new(),
        }
    }

    /// Adds the time, fresh entropy and the template's defaults.
    pub(crate) fn into_message(self, defaults: &Defaults) -> Result<guest_protocol::Identity> {
        Ok(guest_protocol::Identity {
            unix_nanos: unix_nanos()?,
            // It is derived from the hostname, so that it is the same after a boot from disk.
            machine_id: blake3::hash(self.hostname.as_bytes()).to_hex()[..32].into(),
            entropy: random_bytes(),
            hostname: self.hostname,
            access_token: self.access_token,
            env: [self.fallback_env, defaults.env.clone(), self.env]
                .into_iter()
                .flatten()
                .collect(),
            user: defaults.user.clone(),
            workdir: defaults.workdir.clone(),
            boot_reason: self.boot_reason,
            is_for_reading: self.is_for_reading,
            mounts: self.mounts,
        })
    }
}

/// The variables that are the same in every sandbox. A template's start command gets them too.
fn common_env() -> BTreeMap<String, String> {
    [("BROWSER_CDP_URL".into(), format!("http://{}", guest_protocol::BROWSER))].into()
}

pub(crate) fn unix_nanos() -> Result<u64> {
    Ok(SystemTime::UNIX_EPOCH.elapsed()?.as_nanos().try_into()?)
}
