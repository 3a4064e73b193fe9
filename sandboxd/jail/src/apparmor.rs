//! Ubuntu 24.04 lets an unprivileged process use a user namespace only under an AppArmor profile
//! that allows it. Chromium builds its own sandbox from one.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

const RESTRICTION: &str = "/proc/sys/kernel/apparmor_restrict_unprivileged_userns";
/// The profile is attached to no program, so a process enters it only on request. Older parsers
/// reject its syntax, which is why the package doesn't install it as a file.
const PROFILE: &str =
    "abi <abi/4.0>,\nprofile sandboxd-browser flags=(unconfined) {\n  userns,\n}\n";

pub fn restricts_user_namespaces() -> bool {
    fs::read_to_string(RESTRICTION).is_ok_and(|setting| setting.trim() == "1")
}

/// Loads the profile into the kernel, unless it is loaded already. Needs root, and blocks while
/// `apparmor_parser` runs.
pub fn load_browser_profile() -> Result<()> {
    let loaded = fs::read_to_string("/sys/kernel/security/apparmor/profiles").unwrap_or_default();
    if loaded.lines().any(|line| line.starts_with("sandboxd-browser ")) {
        return Ok(());
    }
    let mut parser = Command::new("/sbin/apparmor_parser");
    parser.args(["--replace", "--skip-cache"]).stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut parser =
        parser.spawn().context("running apparmor_parser, from the package apparmor")?;
    parser.stdin.take().expect("it is piped").write_all(PROFILE.as_bytes())?;
    let output = parser.wait_with_output()?;
    ensure!(
        output.status.success(),
        "apparmor_parser: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}

/// Switches this process to the profile, which its children inherit. The process must have one
/// thread and still be root.
pub(crate) fn enter_browser_profile() -> Result<()> {
    fs::write("/proc/self/attr/apparmor/current", "changeprofile sandboxd-browser")
        .context("entering the AppArmor profile sandboxd-browser")
}
