//! The operator's commands, one file for each. Those for sandboxes and templates are in `cli`.

mod backup;
mod df;
mod doctor;
mod env;
mod key;
mod node;
mod pool;
mod prepare;
mod restore;
mod rotate;
mod serve;
mod team;
mod transfer;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sandboxd_cli::{Completions, print, single_thread};
use sandboxd_store::Store;

use crate::config::{Config, Options};
use crate::data_dir::DataDir;
use crate::helper;
use crate::identity::Identity;

/// A Linux microVM for every AI agent, behind the E2B API
#[derive(Debug, clap::Parser)]
#[command(name = "sandboxd", version)]
pub enum Cli {
    #[command(flatten)]
    Client(Box<sandboxd_cli::Command<Options>>),
    /// Run the daemon. The first start builds the base template and makes an API key
    Serve(serve::Serve),
    /// Print the `export` lines that point the SDKs, and these commands, at the daemon
    Env(env::Env),
    /// Check this host, try a sandbox on it, and say how to fix what fails
    Doctor(doctor::Doctor),
    /// Create, list and remove API keys
    Key(key::Key),
    /// Replace the key of the local certificate authority, or that of a cluster's nodes
    Rotate(rotate::Rotate),
    /// List, limit, suspend and remove teams
    Team(team::Team),
    /// List and drain a cluster's nodes, or move this daemon's data into one
    Node(node::Node),
    /// Copy all that this daemon or its cluster has stored to a new folder, while it runs or not
    Backup(backup::Backup),
    /// Fill an empty data folder, or a cluster's empty database, from a backup
    Restore(restore::Restore),
    /// Write one template or snapshot to a file, for another daemon
    Export(transfer::Export),
    /// Take a template or a snapshot from such a file
    Import(transfer::Import),
    /// Show what takes the data folder's space
    Df(df::Df),
    /// Show what lies in each tier of the memory pool, and what sharing saves
    Pool(pool::Pool),
    /// Download and build the images that the first start needs, and print their paths
    Prepare(prepare::Prepare),
    Completions(Completions),
    #[command(hide = true, name = sandboxd_jail::JAILER_COMMAND)]
    Jailer,
    #[command(hide = true, name = sandboxd_jail::SUPERVISOR_COMMAND)]
    Supervisor,
    #[command(hide = true, name = sandboxd_runtime::PROBE_COMMAND)]
    ProbeCriu {
        tree: std::path::PathBuf,
    },
    #[command(hide = true, name = sandboxd_swap::SWAPPER_COMMAND)]
    Swapper {
        job: String,
    },
    #[command(hide = true, name = sandboxd_swap::REMAPPER_COMMAND)]
    Remapper,
    #[command(hide = true)]
    Egress(helper::Egress),
    #[command(hide = true)]
    BrowserService(helper::Browser),
    #[command(hide = true, name = browser_pool::vm::COMMAND)]
    BrowserVm(helper::BrowserVm),
    #[command(hide = true)]
    Pager(helper::Pager),
    #[command(hide = true)]
    VolumeServer(helper::VolumeServer),
    #[command(hide = true, name = sandboxd_converter::CONVERT_COMMAND)]
    Convert {
        order: String,
    },
}

impl Cli {
    pub fn run(self) -> Result<ExitCode> {
        match self {
            Self::Client(command) => return command.run(),
            Self::Completions(completions) => completions.run::<Self>(),
            Self::Serve(serve) => serve.run(),
            Self::Env(env) => env.run(),
            Self::Doctor(doctor) => return doctor.run(),
            Self::Key(key) => key.run(),
            Self::Rotate(rotate) => rotate.run(),
            Self::Team(team) => team.run(),
            Self::Node(node) => node.run(),
            Self::Backup(backup) => backup.run(),
            Self::Restore(restore) => restore.run(),
            Self::Export(export) => export.run(),
            Self::Import(import) => import.run(),
            Self::Df(df) => df.run(),
            Self::Pool(pool) => pool.run(),
            Self::Prepare(prepare) => prepare.run(),
            Self::Convert { order } => sandboxd_converter::run_converter(&order),
            Self::Jailer => match sandboxd_jail::run_jailer()? {},
            Self::Supervisor => match sandboxd_container::run_supervisor()? {},
            Self::ProbeCriu { tree } => sandboxd_container::run_probe(&tree),
            Self::Swapper { job } => sandboxd_swap::run_swapper(&job),
            Self::Remapper => sandboxd_swap::run_remapper(),
            Self::Pager(pager) => pager.run(),
            Self::VolumeServer(server) => server.run(),
            Self::Egress(egress) => egress.run(),
            Self::BrowserService(browser) => browser.run(),
            Self::BrowserVm(browser) => browser.run(),
        }
        .map(|()| ExitCode::SUCCESS)
    }
}

/// The cluster's database, or else that of the data folder.
async fn open_database(config: &Config) -> Result<Store> {
    Ok(match &config.database_url {
        Some(url) => Store::connect(url, "").await?,
        None => Identity::open_store(&DataDir::existing(&config.data_dir)?, config).await?.0,
    })
}

/// Waits until every running daemon has seen a change to keys or teams.
async fn wait_for_daemons() {
    tokio::time::sleep(2 * sandboxd_server::Keys::POLL_INTERVAL).await;
}

fn require_root() -> Result<()> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "this takes root, to build jails and root file systems; run it with sudo"
    );
    // Bases keep the modes that their files get here.
    rustix::process::umask(0o022.into());
    Ok(())
}

fn allow_many_files() -> std::io::Result<()> {
    let most = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?)
}
