//! Reboots or powers off when a signal asks for that. The signals are those of BusyBox's init, so
//! the `reboot` of an Alpine image works like that of `base`.

use std::convert::Infallible;
use std::io;
use std::time::{Duration, Instant};

use guest_protocol::Shutdown;
use rustix::process::{Pid, Signal, WaitOptions, kill_process_group, wait};
use rustix::system::{RebootCommand, reboot};
use tokio::signal::unix::{SignalKind, signal};

/// How long processes get to end after each signal.
const GRACE: Duration = Duration::from_secs(5);

pub async fn requested() -> io::Result<Shutdown> {
    let mut reboot = signal(SignalKind::terminate())?;
    let (mut halt, mut power_off) =
        (signal(SignalKind::user_defined1())?, signal(SignalKind::user_defined2())?);
    Ok(tokio::select! {
        _ = reboot.recv() => Shutdown::Reboot,
        _ = halt.recv() => Shutdown::PowerOff,
        _ = power_off.recv() => Shutdown::PowerOff,
    })
}

/// It blocks, so no client hears of these deaths. The daemon tells each what has happened.
pub fn shut_down(how: Shutdown, is_vm: bool) -> io::Result<Infallible> {
    for signal in [Signal::TERM, Signal::KILL] {
        // The group 1 stands for every process but this one. It fails if there is none.
        let _ = kill_process_group(Pid::INIT, signal);
        let sent = Instant::now();
        while let Ok(child) = wait(WaitOptions::NOHANG)
            && sent.elapsed() < GRACE
        {
            if child.is_none() {
                std::thread::sleep(Duration::from_millis(10));
            }
        }
    }
    // The host flushes a container's disk as it unmounts it.
    if is_vm {
        rustix::fs::sync();
        reboot(if how == Shutdown::Reboot {
            RebootCommand::Restart
        } else {
            RebootCommand::PowerOff
        })?;
    }
    std::process::exit(how.exit_status())
}
