//! `sandboxd ssh`, and the two commands that let the stock `ssh` reach sandboxes by itself.
//!
//! `ssh` runs `sandboxd ssh-proxy` in place of a TCP connection. That starts an SSH server for the
//! one connection, as a command in the sandbox, and passes on its stdin and stdout. So the API key
//! is the only credential, and the daemon's certificate is what identifies the server.

mod config;
mod proxy;

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use sandboxd_client::Client;

pub use self::config::SshConfig;
pub use self::proxy::SshProxy;

/// A sandbox's host name is its id and this.
const SUFFIX: &str = ".sandboxd";
/// The login name that stands for the template's user.
const DEFAULT_USER: &str = "default";

#[derive(Debug, clap::Args)]
pub struct Ssh {
    /// An id or the start of one, then whatever else ssh takes: options, and a command
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true, value_names = ["[USER@]SANDBOX", "ARGUMENTS"], num_args = 1..)]
    words: Vec<String>,
}

impl Ssh {
    pub async fn run(self, client: &Client) -> Result<u8> {
        let (target, arguments) = self.words.split_first().context("name a sandbox")?;
        let (user, sandbox) = target.rsplit_once('@').unwrap_or(("", target));
        let (id, (url, key)) = (client.resolve(sandbox).await?, client.credentials());
        let mut ssh = Command::new("ssh");
        ssh.env("SANDBOXD_URL", url).env("SANDBOXD_API_KEY", key);
        // Of two values for one option, ssh takes the first.
        ssh.args(["-l", if user.is_empty() { DEFAULT_USER } else { user }]);
        for option in options(None)? {
            ssh.args(["-o", &option]);
        }
        let error = ssh.arg(format!("{id}{SUFFIX}")).args(arguments).exec();
        Err(error).context("running ssh, which OpenSSH's client provides")
    }
}

/// Lines for `ssh_config`. With no file of credentials, the proxy reads its variables.
fn options(credentials: Option<&Path>) -> Result<Vec<String>> {
    let quote = |path: &Path| -> Result<String> {
        let text = path.to_str().filter(|text| !text.contains(char::is_control));
        let text = text.with_context(|| format!("ssh can't take the path {path:?}"))?;
        Ok(shlex::try_quote(text)?.replace('%', "%%"))
    };
    let mut proxy = format!("ProxyCommand {} ssh-proxy", quote(&std::env::current_exe()?)?);
    if let Some(path) = credentials {
        proxy += &format!(" --credentials {}", quote(path)?);
    }
    let fixed = [
        // Each connection has a new host key.
        "StrictHostKeyChecking no",
        "UserKnownHostsFile /dev/null",
        "LogLevel ERROR",
        // A sandbox is not trusted, whatever the user's settings give to other hosts.
        "PreferredAuthentications none",
        "ForwardAgent no",
        "ForwardX11 no",
    ];
    Ok([format!("{proxy} -- '%h' '%r'")].into_iter().chain(fixed.map(Into::into)).collect())
}
