//! Readies a guest whose TLS is opened on its way out: it must trust its team's authority, and its
//! programs get placeholders where they look for tokens.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use sandboxd_net::egress::{host_roots, placeholder};
use sandboxd_store::SandboxRecord;

use crate::link::Link;
use crate::network::egress_rules;
use crate::script::{Script, Session};

const BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
/// Python's HTTP clients, Node and some others have lists of their own, and ignore the system's.
const BUNDLE_VARIABLES: [&str; 4] =
    ["AWS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"];
const INSTALL: &str = include_str!("trust.sh");

/// For a sandbox whose TLS is opened. A template's or a user's own values take precedence.
pub fn bundle_variables(record: &SandboxRecord) -> BTreeMap<String, String> {
    let is_opened = egress_rules(&record.spec.network).is_ok_and(|it| !it.injection.is_empty());
    BUNDLE_VARIABLES
        .iter()
        .filter(|_| is_opened)
        .map(|&name| (name.into(), BUNDLE.into()))
        .collect()
}

pub fn placeholder_variables(record: &SandboxRecord) -> BTreeMap<String, String> {
    let variable = |name: &String| (name.to_ascii_uppercase().replace('-', "_"), placeholder(name));
    record.spec.network.secrets.keys().map(variable).collect()
}

/// A guest's variables are set when it starts. So for rules that have come since, `with_profile`
/// makes login shells set them, which is how the SDKs run commands.
pub async fn install(
    link: &Link,
    record: &SandboxRecord,
    certificate: &str,
    with_profile: bool,
) -> Result<()> {
    let variables = bundle_variables(record).into_iter().chain(placeholder_variables(record));
    // Names have only letters, digits and underscores, and values have no quote.
    let exports =
        variables.filter(|it| with_profile && !it.0.starts_with(|it: char| it.is_ascii_digit()));
    let exports = exports
        .map(|(name, value)| format!("[ -n \"${{{name}-}}\" ] || export {name}='{value}'\n"));
    let exports: String = exports.collect();
    // A snapshot's other sandboxes may have other rules.
    let profile = match exports.is_empty() {
        true => exports,
        false => format!("if [ \"$E2B_SANDBOX_ID\" = {} ]; then\n{exports}fi\n", record.id),
    };
    let hosts = egress_rules(&record.spec.network)?.injection.exact_hosts();
    let hosts = Vec::from_iter(hosts).join(" ");
    let env =
        [("BUNDLE", BUNDLE), ("AUTHORITY", certificate), ("HOSTS", &hosts), ("PROFILE", &profile)];
    let env = env.map(|(name, value)| (name.into(), value.into())).into();
    let session = Session::of(link.clone(), record);
    let run = async |text: &str| {
        session.run(Script { env: &env, ..Script::as_root(text) }, &|_| {}).await
    };
    if run(INSTALL).await.is_ok() {
        return Ok(());
    }
    // An image that has no list gets the host's, so that the variables hide no program's own.
    let roots = tokio::task::spawn_blocking(host_roots).await?;
    let with_roots = format!(
        "[ -s \"$BUNDLE\" ] || {{ mkdir -p \"${{BUNDLE%/*}}\" && printf %s '{roots}' >\"$BUNDLE\"; }}\n{INSTALL}"
    );
    run(&with_roots)
        .await
        .context("adding a certificate authority to the guest, which takes /bin/sh")
}
