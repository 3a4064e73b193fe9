//! The hidden command that the daemon starts as its egress process.

use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Result;

use super::LogFormat;

#[derive(Debug, clap::Args)]
pub struct Egress {
    uid: u32,
    #[arg(value_enum)]
    log_format: LogFormat,
}

pub fn command(uid: u32, log_format: LogFormat) -> Command {
    let format = if log_format == LogFormat::Json { "json" } else { "text" };
    // This path still works after an upgrade has replaced the file.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("sandboxd").args(["egress", &uid.to_string(), format]);
    command
        .env_clear()
        .envs(std::env::var_os("SANDBOXD_LOG").map(|filter| ("SANDBOXD_LOG", filter)));
    command.current_dir("/").stdout(std::process::Stdio::null());
    command
}

impl Egress {
    pub fn run(self) -> Result<()> {
        sandboxd_jail::confine_service(self.uid)?;
        self.log_format.install();
        let daemon = std::io::stdin().as_fd().try_clone_to_owned()?;
        Ok(tokio::runtime::Runtime::new()?.block_on(sandboxd_net::egress::serve(daemon))?)
    }
}
