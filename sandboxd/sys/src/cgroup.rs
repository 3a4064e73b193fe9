//! Reads what every cgroup of version 2 has, whichever controllers are on.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use walkdir::WalkDir;

/// The CPU time of all that has run in a group.
pub fn cpu_time(folder: &Path) -> io::Result<Duration> {
    let text = fs::read_to_string(folder.join("cpu.stat"))?;
    let micros = text.lines().find_map(|line| line.strip_prefix("usage_usec ")?.parse().ok());
    micros.map(Duration::from_micros).ok_or_else(|| io::Error::other("cpu.stat has no usage"))
}

/// The threads in a group and in the groups below it.
pub fn threads(folder: &Path) -> io::Result<Vec<u32>> {
    let lists = read_in_each_group(folder, "cgroup.threads")?;
    lists.iter().flat_map(|it| it.lines()).map(|id| id.parse().map_err(io::Error::other)).collect()
}

/// Whether every thread of a group that has been told to freeze has stopped.
///
/// A group reports `frozen 1` as soon as either its own threads or the groups below it have. So
/// each group is asked, and no thread may still be on its way to the freezer.
pub fn is_frozen(folder: &Path) -> io::Result<bool> {
    let is_running = |thread| stat_fields(thread).first().is_some_and(|state| state == "R");
    Ok(read_in_each_group(folder, "cgroup.events")?.iter().all(|it| it.contains("frozen 1"))
        && !threads(folder)?.into_iter().any(is_running))
}

/// The fields of a thread's `stat` that follow its name, from its state on. They are empty if it
/// has ended.
pub fn stat_fields(thread: u32) -> Vec<String> {
    let stat = fs::read(format!("/proc/{thread}/stat")).unwrap_or_default();
    let after_name = stat.rsplit(|&byte| byte == b')').next().unwrap_or_default();
    String::from_utf8_lossy(after_name).split_whitespace().map(Into::into).collect()
}

/// Leaves out a group below `folder` that is removed meanwhile.
fn read_in_each_group(folder: &Path, name: &str) -> io::Result<Vec<String>> {
    let mut texts = vec![fs::read_to_string(folder.join(name))?];
    let groups = WalkDir::new(folder).min_depth(1).into_iter();
    for group in groups.filter_entry(|entry| entry.file_type().is_dir()) {
        match group.map_err(io::Error::from).and_then(|it| fs::read_to_string(it.path().join(name)))
        {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => {}
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            text => texts.push(text?),
        }
    }
    Ok(texts)
}
