//! The hidden commands that the daemon starts: each team's egress process, each browser's service, each
//! volume's server, and a node's pager.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use sandboxd_volume_server::Storage;

use crate::logging::LogFormat;
use sandboxd_cli::single_thread;

/// Each team has its own process.
const MAX_EGRESS_THREADS: usize = 8;

#[derive(Debug, clap::Args)]
pub struct Egress {
    uid: u32,
    #[arg(value_enum)]
    log_format: LogFormat,
}

#[derive(Debug, clap::Args)]
pub struct Browser {
    #[arg(value_enum)]
    log_format: LogFormat,
}

#[derive(Debug, clap::Args)]
pub struct BrowserVm {
    /// [`browser_pool::Settings`], as JSON.
    settings: String,
}

#[derive(Debug, clap::Args)]
pub struct Pager {
    uid: u32,
    #[arg(value_enum)]
    log_format: LogFormat,
    /// [`sandboxd_cluster::PagerOptions`], as JSON.
    options: String,
}

#[derive(Debug, clap::Args)]
pub struct VolumeServer {
    uid: u32,
    #[arg(value_enum)]
    log_format: LogFormat,
    /// A [`Storage`], as JSON.
    storage: String,
    folder: PathBuf,
    slots: PathBuf,
    #[arg(long)]
    shared: bool,
}

fn command(arguments: &[&str], log_format: LogFormat) -> Command {
    let format = if log_format == LogFormat::Json { "json" } else { "text" };
    // This path still works after an upgrade has replaced the file.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("sandboxd").args(arguments).arg(format);
    command
        .env_clear()
        .envs(std::env::var_os("SANDBOXD_LOG").map(|filter| ("SANDBOXD_LOG", filter)));
    command.current_dir("/").stdout(std::process::Stdio::null());
    command
}

impl Egress {
    pub(super) fn command(uid: u32, log_format: LogFormat) -> Command {
        command(&["egress", &uid.to_string()], log_format)
    }

    pub fn run(self) -> Result<()> {
        let threads = std::thread::available_parallelism()?.get().min(MAX_EGRESS_THREADS);
        sandboxd_jail::confine_service(self.uid)?;
        self.log_format.install();
        let daemon = std::io::stdin().as_fd().try_clone_to_owned()?;
        let mut tokio = tokio::runtime::Builder::new_multi_thread();
        let tokio = tokio.worker_threads(threads).enable_all().build()?;
        Ok(tokio.block_on(sandboxd_net::egress::serve(daemon))?)
    }
}

impl Pager {
    pub(super) fn launcher(uid: u32, log_format: LogFormat) -> sandboxd_cluster::Launcher {
        sandboxd_cluster::Launcher(Box::new(move || {
            let is_for_s3 = |(name, _): &(OsString, _)| {
                let name = name.to_string_lossy().to_ascii_uppercase();
                name.starts_with("AWS_")
                    || name.starts_with("SSL_CERT_")
                    || name.ends_with("_PROXY")
            };
            let mut command = command(&["pager", &uid.to_string()], log_format);
            command.envs(std::env::vars_os().filter(is_for_s3)).stdin(std::process::Stdio::null());
            command
        }))
    }

    pub fn run(self) -> Result<()> {
        self.log_format.install();
        sandboxd_cluster::run_pager(self.uid, &serde_json::from_str(&self.options)?)
    }
}

impl Browser {
    pub(super) fn launcher(log_format: LogFormat) -> browser_pool::Launcher {
        browser_pool::Launcher(Box::new(move || command(&["browser-service"], log_format)))
    }

    pub fn run(self) -> Result<()> {
        self.log_format.install();
        let daemon = sandboxd_jail::browser::enter()?;
        let tokio = single_thread()?;
        if let Err(error) = tokio.block_on(browser_pool::serve(daemon)) {
            tracing::error!("a browser has failed: {error:#}");
        }
        tokio.shutdown_background();
        Ok(())
    }
}

impl BrowserVm {
    /// It runs inside the VM, as root.
    pub fn run(self) -> Result<()> {
        let [loader, arguments @ ..] = browser_pool::vm::program();
        let mut service = Command::new(loader);
        service.args(arguments).args(["browser-service", "text"]).env_clear().current_dir("/");
        single_thread()?
            .block_on(browser_pool::vm::serve(serde_json::from_str(&self.settings)?, service))
    }
}

impl VolumeServer {
    pub(super) fn launcher(slots: PathBuf, log_format: LogFormat) -> sandboxd_volumes::Launcher {
        sandboxd_volumes::Launcher(Box::new(move |uid, folder, storage, is_shared| {
            let mut command = command(&["volume-server", &uid.to_string()], log_format);
            command.arg(serde_json::to_string(&storage).expect("it has only strings as keys"));
            command.arg(folder).arg(&slots).args(is_shared.then_some("--shared"));
            command
        }))
    }

    pub fn run(self) -> Result<()> {
        self.log_format.install();
        let storage: Storage = serde_json::from_str(&self.storage)?;
        match sandboxd_volume_server::run(
            self.uid,
            &self.folder,
            storage,
            self.shared,
            &self.slots,
        )? {}
    }
}
