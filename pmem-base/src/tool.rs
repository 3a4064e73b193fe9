//! Runs the host's programs at build time. None of them runs when a sandbox starts.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

/// Each program that we run, with the Debian package that holds it.
pub const TOOLS: &[(&str, &str)] = &[
    ("cp", "coreutils"),
    ("depmod", "kmod"),
    ("fsck.erofs", "erofs-utils"),
    ("ldd", "libc-bin"),
    ("mke2fs", "e2fsprogs"),
    ("mkfs.erofs", "erofs-utils"),
    ("mmdebstrap", "mmdebstrap"),
    ("modprobe", "kmod"),
    ("nft", "nftables"),
    ("setpriv", "util-linux"),
    ("tar", "tar"),
    ("unshare", "util-linux"),
];

const SYSTEM_PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);
const KEPT_LINES: usize = 200;
const SHOWN_LINES: usize = 20;

static PREFERRED: OnceLock<PathBuf> = OnceLock::new();

/// Makes the programs in `folder` take precedence over the host's. Only the first call has an
/// effect.
pub fn prefer(folder: PathBuf) {
    PREFERRED.get_or_init(|| folder);
}

/// Looks on PATH, then in the system's folders, which many users' PATH lacks.
pub fn find(name: &str) -> Result<PathBuf> {
    if let Some(preferred) = PREFERRED.get().map(|it| it.join(name)).filter(|it| it.is_file()) {
        return Ok(preferred);
    }
    which::which(name).or_else(|_| which::which_in(name, Some(SYSTEM_PATH), "/")).with_context(
        || {
            let package = TOOLS.iter().find(|tool| tool.0 == name).map_or(name, |tool| tool.1);
            format!("{name} is not installed; on Debian or Ubuntu, run `apt-get install {package}`")
        },
    )
}

/// Builds a command that dies with this process, and inherits no environment variables except the
/// HTTP proxy settings.
pub fn command(name: &str) -> Result<Command> {
    let mut command = Command::new(find("setpriv")?);
    command.args(["--pdeathsig", "KILL"]).arg(find(name)?);
    command.env_clear().env("PATH", SYSTEM_PATH).env("LC_ALL", "C.UTF-8");
    let is_proxy = |name: &str| ["http_proxy", "https_proxy", "no_proxy"].contains(&name);
    command.envs(std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_proxy)));
    Ok(command)
}

/// Runs `command` and returns the last lines of its output. During a long run, a line is logged
/// every few seconds as progress.
pub fn run(doing: &str, mut command: Command) -> Result<Vec<String>> {
    let (output, writer) = std::io::pipe()?;
    command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
    let mut child = command.spawn().with_context(|| doing.to_owned())?;
    // The command holds the pipe's other end.
    drop(command);

    let (mut lines, mut reported) = (VecDeque::new(), Instant::now());
    for line in BufReader::new(output).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim().to_owned();
        if reported.elapsed() > PROGRESS_INTERVAL && !line.is_empty() {
            tracing::info!("{doing}: {}", &line[..line.floor_char_boundary(100)]);
            reported = Instant::now();
        }
        if lines.len() == KEPT_LINES {
            lines.pop_front();
        }
        lines.push_back(line);
    }
    let (status, lines) = (child.wait()?, Vec::from(lines));
    let last = &lines[lines.len().saturating_sub(SHOWN_LINES)..];
    ensure!(status.success(), "{doing} failed ({status}):\n{}", last.join("\n"));
    Ok(lines)
}
