//! Reads what every cgroup of version 2 has, whichever controllers are on.

use std::io;
use std::path::Path;
use std::time::Duration;

/// The CPU time of all that has run in a group.
pub fn cpu_time(folder: &Path) -> io::Result<Duration> {
    let text = std::fs::read_to_string(folder.join("cpu.stat"))?;
    let micros = text.lines().find_map(|line| line.strip_prefix("usage_usec ")?.parse().ok());
    micros.map(Duration::from_micros).ok_or_else(|| io::Error::other("cpu.stat has no usage"))
}
