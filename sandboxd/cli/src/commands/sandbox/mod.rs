//! The commands for sandboxes, which follow Docker's conventions.

mod attach;
mod browser;
mod cp;
mod exec;
mod history;
mod keep_alive;
mod label;
mod lifecycle;
mod logs;
mod ls;
mod port_forward;
mod prune;
mod resize;
mod run;
mod search;
mod snapshots;
mod ssh;
mod top;
mod unpack;
mod url;

use std::process::ExitCode;

use anyhow::Result;
use sandboxd_client::Client;

use super::single_thread;
use crate::daemon::LocalDaemon;
use crate::print::complain;
use crate::teams::Teams;

/// As in Docker, so that a script can tell our failure from its command's.
const OWN_FAILURE: u8 = 125;

#[derive(Debug, clap::Subcommand)]
pub enum Verb<L: LocalDaemon> {
    /// Run a command in a new sandbox, which is paused afterwards unless --rm or -d is given
    Run(Remote<run::Run, L>),
    /// Pull images, so that no sandbox has to wait for them
    Pull(Remote<super::pull::Pull, L>),
    /// Run a command in a sandbox
    Exec(Remote<exec::Exec, L>),
    /// Open a shell in a sandbox, or in a new one that is removed afterwards
    Shell(Remote<exec::Shell, L>),
    /// Log in to a sandbox with ssh, and resume it if it is paused
    Ssh(Remote<ssh::Ssh, L>),
    /// Set up ssh, so that it and scp, rsync, git and editors reach the host ID.sandboxd
    SshConfig(Remote<ssh::SshConfig, L>),
    /// Connect stdin and stdout to an SSH server in a sandbox; ssh runs this
    #[command(hide = true)]
    SshProxy(ssh::SshProxy),
    /// Pass connections to local TCP ports on to a sandbox's ports
    PortForward(Remote<port_forward::PortForward, L>),
    /// List sandboxes
    #[command(visible_alias = "ps")]
    Ls(Remote<ls::Ls, L>),
    /// Copy a file or a folder into a sandbox, or out of one
    Cp(Remote<cp::Cp, L>),
    /// Show a sandbox's events on stderr, and the output of its detached commands on stdout
    Logs(Remote<logs::Logs, L>),
    /// Save sandboxes' processes and files, and free their VMs
    #[command(visible_alias = "stop")]
    Pause(Remote<lifecycle::Pause, L>),
    /// Let paused sandboxes go on
    #[command(visible_alias = "start")]
    Resume(Remote<lifecycle::Resume, L>),
    /// Boot a sandbox's files with other amounts of CPU, memory or disk; its processes end
    Resize(Remote<resize::Resize, L>),
    /// Copy a sandbox as it is now, with its processes
    Fork(Remote<lifecycle::Fork, L>),
    /// Save a sandbox as a template for others
    Snapshot(Remote<snapshots::Snapshot, L>),
    /// List snapshots, with their time, size, source and labels
    Snapshots(Remote<snapshots::Snapshots, L>),
    /// List a sandbox's steps, or start or delete its history
    History(Remote<history::History, L>),
    /// Return a sandbox's processes and files to a step or a snapshot
    Rollback(Remote<history::Rollback, L>),
    /// List the files that differ between two steps or snapshots, or from the template
    Diff(Remote<history::Diff, L>),
    /// Find the step after which a command began to fail
    Bisect(Remote<search::Bisect, L>),
    /// Run each of several commands in a fork of its own
    Try(Remote<search::Try, L>),
    /// Give a sandbox the processes and files of one of its forks
    Adopt(Remote<search::Adopt, L>),
    /// Set or remove a sandbox's labels
    Label(Remote<label::Label, L>),
    /// Print a link that opens a port of a sandbox in a browser
    Url(Remote<url::Url, L>),
    /// Print the URL at which Playwright and the like reach a sandbox's browser
    Browser(Remote<browser::Browser, L>),
    /// End sandboxes for good, running or paused
    Rm(Remote<lifecycle::Rm, L>),
    /// Show what each running sandbox costs the host
    Top(Remote<top::Top, L>),
    /// Free disk space: empty the build cache, and if asked delete paused sandboxes and snapshots
    Prune(Remote<prune::Prune, L>),
}

#[derive(Debug, clap::Args)]
pub struct Remote<T: clap::Args, L: LocalDaemon> {
    #[command(flatten)]
    verb: T,
    #[command(flatten)]
    teams: Teams<L>,
}

fn block_on<R>(work: impl Future<Output = Result<R>>) -> Result<R> {
    let tokio = single_thread()?;
    let result = tokio.block_on(work);
    // A read of stdin can't be cancelled.
    tokio.shutdown_background();
    result
}

impl<T: clap::Args, L: LocalDaemon> Remote<T, L> {
    fn for_teams<R>(self, run: impl AsyncFnOnce(T, &Teams<L>) -> Result<R>) -> Result<R> {
        block_on(run(self.verb, &self.teams))
    }

    fn call<R>(self, run: impl AsyncFnOnce(T, &Client) -> Result<R>) -> Result<R> {
        self.for_teams(async |verb, teams| run(verb, &teams.one()?).await)
    }

    fn command(self, run: impl AsyncFnOnce(T, &Client) -> Result<u8>) -> Result<u8> {
        Ok(self.call(run).inspect_err(complain).unwrap_or(OWN_FAILURE))
    }

    fn plain(self, run: impl AsyncFnOnce(T, &Client) -> Result<()>) -> Result<u8> {
        self.call(run).map(|()| 0)
    }
}

impl<L: LocalDaemon> Verb<L> {
    pub fn run(self) -> Result<ExitCode> {
        match self {
            Self::Run(it) => it.command(run::Run::run),
            Self::Pull(it) => it.plain(super::pull::Pull::run),
            Self::Exec(it) => it.command(exec::Exec::run),
            Self::Shell(it) => it.command(exec::Shell::run),
            Self::Ssh(it) => it.command(ssh::Ssh::run),
            Self::SshConfig(it) => it.for_teams(ssh::SshConfig::run).map(|()| 0),
            Self::SshProxy(it) => block_on(it.run()).map(|()| 0),
            Self::PortForward(it) => it.plain(port_forward::PortForward::run),
            Self::Ls(it) => it.for_teams(ls::Ls::run).map(|()| 0),
            Self::Cp(it) => it.plain(cp::Cp::run),
            Self::Logs(it) => it.for_teams(logs::Logs::run).map(|()| 0),
            Self::Pause(it) => it.for_teams(lifecycle::Pause::run),
            Self::Resume(it) => it.for_teams(lifecycle::Resume::run),
            Self::Resize(it) => it.plain(resize::Resize::run),
            Self::Fork(it) => it.call(lifecycle::Fork::run),
            Self::Snapshot(it) => it.plain(snapshots::Snapshot::run),
            Self::Snapshots(it) => it.for_teams(snapshots::Snapshots::run).map(|()| 0),
            Self::History(it) => it.plain(history::History::run),
            Self::Rollback(it) => it.plain(history::Rollback::run),
            Self::Diff(it) => it.plain(history::Diff::run),
            Self::Bisect(it) => it.plain(search::Bisect::run),
            Self::Try(it) => it.command(search::Try::run),
            Self::Adopt(it) => it.plain(search::Adopt::run),
            Self::Label(it) => it.plain(label::Label::run),
            Self::Url(it) => it.plain(url::Url::run),
            Self::Browser(it) => it.plain(browser::Browser::run),
            Self::Prune(it) => it.for_teams(prune::Prune::run),
            Self::Rm(it) => it.for_teams(lifecycle::Rm::run),
            Self::Top(it) => it.for_teams(top::Top::run).map(|()| 0),
        }
        .map(ExitCode::from)
    }
}
