//! `sandboxd ssh-proxy`.

use std::future::pending;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sandboxd_client::{Client, Event, Process, Spawn};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::signal::unix::{SignalKind, signal};

use super::super::keep_alive::{keeping_alive, wake};
use super::{DEFAULT_USER, SUFFIX};
use crate::daemon::{self, NoLocalDaemon};

/// What `ssh` has written gathers here while the last request is under way.
const INPUT_BUFFER_BYTES: usize = 1 << 20;

#[derive(Debug, clap::Args)]
pub struct SshProxy {
    /// The file in which `ssh-config` has saved the URL and the key [default: the variables]
    #[arg(long, value_name = "FILE")]
    credentials: Option<PathBuf>,
    host: String,
    login: String,
}

#[derive(Serialize, Deserialize)]
pub struct Credentials {
    pub url: String,
    pub key: String,
}

fn saved_client(path: &Path) -> Result<Client> {
    let Credentials { url, key } = serde_json::from_slice(&std::fs::read(path)?)?;
    Ok(Client::new(&url, &key)?)
}

impl SshProxy {
    pub async fn run(self) -> Result<()> {
        let Self { credentials, host, login } = self;
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        ensure!(login.bytes().all(is_plain), "'{login}' is not the name of an account");
        let client = match credentials {
            Some(path) => saved_client(&path).with_context(|| {
                format!("reading {}; run `sandboxd ssh-config` again", path.display())
            })?,
            None => daemon::find(&NoLocalDaemon {})?,
        };
        let guest = wake(&client, host.strip_suffix(SUFFIX).unwrap_or(&host)).await?;
        let program = client.install_ssh_server(&guest.id).await?.program;
        // When ssh ends, our stdin does too, and the server must hear of that before we go.
        let _ignored = [signal(SignalKind::hangup())?, signal(SignalKind::interrupt())?];
        let spawn = Spawn { stdin: true, ..Spawn::program(&[&program, &login]) };
        let user = Some(&*login).filter(|&name| name != DEFAULT_USER);
        keeping_alive(&guest, relay(guest.as_user(user).spawn(spawn).await?)).await
    }
}

/// The server is never killed, since that would also kill what its sessions have left running.
async fn relay(mut server: Process) -> Result<()> {
    let (input, (reader, mut writer)) =
        (server.input.clone(), tokio::io::duplex(INPUT_BUFFER_BYTES));
    let gather = async {
        let _ = tokio::io::copy(&mut tokio::io::stdin(), &mut writer).await;
        writer.shutdown().await?;
        pending().await
    };
    let show = async {
        let mut stdout = tokio::io::stdout();
        loop {
            match server.next().await? {
                // If ssh has gone, the end of our stdin follows.
                Event::Stdout(bytes) => {
                    drop((stdout.write_all(&bytes).await, stdout.flush().await))
                }
                Event::Stderr(bytes) => anstream::eprint!("{}", String::from_utf8_lossy(&bytes)),
                Event::End { .. } | Event::TimedOut => return Ok(()),
            }
        }
    };
    tokio::select! {
        failed = gather => failed,
        sent = input.feed(reader) => Ok(sent?),
        ended = show => ended,
    }
}
