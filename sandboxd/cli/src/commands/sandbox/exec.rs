//! `sandboxd exec` and `sandboxd shell`.

use std::collections::BTreeMap;
use std::io::IsTerminal;

use anyhow::{Result, anyhow};
use sandboxd_client::{Client, Event, Guest, Spawn};

use super::attach::{attach, terminal_size};
use super::keep_alive::keeping_alive;
use super::logs::OUTPUT;
use super::run::{New, Run};
use crate::print;

/// It prints a line once it has found the program.
const DETACHED: &str = r#"command -v -- "$1" >/dev/null || exit 127; echo; exec "$@""#;
const SHELL: [&str; 3] = ["sh", "-c", r#"exec "$(command -v bash || echo sh)" -l"#];

/// How a command is run.
#[derive(Debug, Default, clap::Args)]
pub struct How {
    /// Give the command our stdin
    #[arg(short, long)]
    interactive: bool,
    /// Give it a terminal
    #[arg(short, long)]
    tty: bool,
    /// Leave it running; `sandboxd logs` shows its output
    #[arg(short, long, conflicts_with_all = ["interactive", "tty"])]
    pub detach: bool,
    #[command(flatten)]
    pub place: Place,
}

#[derive(Debug, Default, clap::Args)]
pub struct Place {
    /// Set a variable. With no value, it has the one that it has here
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// The folder to start in [default: the template's]
    #[arg(short, long, value_name = "DIR")]
    pub workdir: Option<String>,
    /// The user to run as [default: the template's]
    #[arg(short, long, value_name = "NAME")]
    pub user: Option<String>,
}

impl Place {
    pub fn variables(&self) -> BTreeMap<String, String> {
        crate::flags::variables(&self.env)
    }
}

impl How {
    pub async fn run_and_keep_alive(&self, guest: &Guest, words: &[String]) -> Result<u8> {
        keeping_alive(guest, self.run(guest, words)).await
    }

    /// A sandbox doesn't time out under somebody who is typing in it.
    async fn run_in(&self, client: &Client, sandbox: &str, words: &[String]) -> Result<u8> {
        let guest = client.guest(sandbox).await?;
        match self.interactive && self.tty {
            true => self.run_and_keep_alive(&guest, words).await,
            false => self.run(&guest, words).await,
        }
    }

    /// With no words, it is a shell.
    pub async fn run(&self, guest: &Guest, words: &[String]) -> Result<u8> {
        let shell = SHELL.map(String::from);
        let words = if words.is_empty() { &shell } else { words };
        let mut spawn = match self.detach {
            true => Spawn::script(&format!("{DETACHED} >>{OUTPUT} 2>&1"), words),
            false => Spawn::program(words),
        };
        if self.tty {
            spawn.env = [("TERM", "xterm-256color"), ("LANG", "C.UTF-8")]
                .map(|(name, value)| (name.into(), value.into()))
                .into();
            spawn.terminal = Some(terminal_size());
        }
        spawn.env.extend(self.place.variables());
        (spawn.cwd, spawn.stdin) = (self.place.workdir.clone(), self.interactive);
        let user = guest.as_user(self.place.user.as_deref());
        if !self.detach {
            return attach(&user, spawn).await;
        }
        // Every user's commands add to the one file.
        let make = Spawn::script(r#"umask 0; mkdir -pm 755 "${1%/*}" && : >>"$1""#, &[OUTPUT]);
        guest.as_user(Some("root")).spawn(make).await?.succeed().await?;
        let Event::End { code, .. } = user.spawn(spawn).await?.next().await? else { return Ok(0) };
        print::complain(&anyhow!("{}: not found", words[0]));
        Ok(code)
    }
}

#[derive(Debug, clap::Args)]
pub struct Exec {
    #[command(flatten)]
    how: How,
    /// A sandbox's id or the start of one, then the command and its arguments
    #[arg(required = true, num_args = 2.., trailing_var_arg = true, value_names = ["SANDBOX", "COMMAND"])]
    words: Vec<String>,
}

/// The first word, and the command after it, with or without `--` between them.
pub fn split(words: &[String]) -> (&str, &[String]) {
    match words {
        [] => ("base", words),
        [first, dashes, command @ ..] if dashes == "--" => (first, command),
        [first, command @ ..] => (first, command),
    }
}

impl Exec {
    pub async fn run(self, client: &Client) -> Result<u8> {
        let (sandbox, command) = split(&self.words);
        self.how.run_in(client, sandbox, command).await
    }
}

#[derive(Debug, clap::Args)]
pub struct Shell {
    /// A sandbox's id, or the start of one
    sandbox: Option<String>,
    /// For the new sandbox [default: base]
    #[arg(long, conflicts_with = "sandbox")]
    template: Option<String>,
    #[command(flatten)]
    place: Place,
}

impl Shell {
    pub async fn run(self, client: &Client) -> Result<u8> {
        let tty = std::io::stdin().is_terminal();
        let how = How { interactive: true, tty, detach: false, place: self.place };
        match self.sandbox {
            Some(sandbox) => how.run_in(client, &sandbox, &[]).await,
            None => {
                let words = Vec::from_iter(self.template);
                Run { how, new: New::default(), rm: true, json: false, words }.run(client).await
            }
        }
    }
}
