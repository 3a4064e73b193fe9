//! Measures and limits what each jail reads from and writes to the data folder's disk.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::{major, minor};

use crate::cgroup::{Cgroup, Hierarchy, parent_cgroup};

/// Version 1's limits: bytes read and written, and then requests.
const V1_LIMITS: [&str; 4] = ["read_bps", "write_bps", "read_iops", "write_iops"];

/// A whole block device, since the kernel limits no partition.
#[derive(Debug)]
pub struct Device {
    /// Its major and minor number, as in `8:0`.
    number: String,
    stat: PathBuf,
}

/// Reads and writes together: a total so far, or a rate for each second.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Transfers {
    pub bytes: u64,
    pub requests: u64,
}

impl Device {
    /// The device that holds the slots in `folder`. Fails if their jails can't be limited on it.
    pub fn of(folder: &Path) -> Result<Self> {
        let mut id = folder.metadata()?.dev();
        if major(id) == 0 {
            id = source_of(folder).context("the data folder is on no block device")?;
        }
        let mut sys = fs::canonicalize(format!("/sys/dev/block/{}:{}", major(id), minor(id)))?;
        if sys.join("partition").exists() {
            sys.pop();
        }
        let number = fs::read_to_string(sys.join("dev"))?.trim().into();
        let device = Self { number, stat: sys.join("stat") };
        // Version 1 counts nothing on a device until a limit has been written for it.
        limit(&parent_cgroup(folder)?, &device.number, None)
            .context("the kernel has no controller for disk I/O")?;
        Ok(device)
    }

    /// How many reads and writes it has done for anybody, and the time that they took in all.
    pub fn requests_and_time(&self) -> io::Result<(u64, Duration)> {
        let text = fs::read_to_string(&self.stat)?;
        let fields: Vec<u64> = text.split_whitespace().filter_map(|it| it.parse().ok()).collect();
        match fields[..] {
            [reads, _, _, read_millis, writes, _, _, write_millis, ..] => {
                Ok((reads + writes, Duration::from_millis(read_millis + write_millis)))
            }
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    pub(crate) fn used_by(&self, cgroup: &Cgroup) -> Option<Transfers> {
        let (hierarchy, folder) = cgroup.io_folder()?;
        let rows = |name| -> Option<Vec<String>> {
            let (text, start) = (fs::read_to_string(folder.join(name)).ok()?, &self.number);
            let rows = text.lines().filter_map(|row| row.strip_prefix(start)?.strip_prefix(' '));
            Some(rows.map(Into::into).collect())
        };
        let sum = |fields: &[String], names: [&str; 2]| -> u64 {
            let values = fields.iter().flat_map(|it| names.map(|name| it.strip_prefix(name)));
            values.filter_map(|value| value?.parse::<u64>().ok()).sum()
        };
        let (bytes, requests) = match hierarchy {
            Hierarchy::V2 => {
                let fields: Vec<_> = rows("io.stat")?.concat().split(' ').map(Into::into).collect();
                (sum(&fields, ["rbytes=", "wbytes="]), sum(&fields, ["rios=", "wios="]))
            }
            Hierarchy::Hybrid => (
                sum(&rows("blkio.throttle.io_service_bytes")?, ["Read ", "Write "]),
                sum(&rows("blkio.throttle.io_serviced")?, ["Read ", "Write "]),
            ),
        };
        Some(Transfers { bytes, requests })
    }

    pub(crate) fn limit(&self, cgroup: &Cgroup, rate: Option<Transfers>) -> io::Result<()> {
        limit(cgroup, &self.number, rate)
    }
}

/// Btrfs, for one, gives its files a device number of its own.
fn source_of(folder: &Path) -> Option<u64> {
    let mounts = procfs::process::Process::myself().ok()?.mountinfo().ok()?;
    let above = mounts.into_iter().filter(|mount| folder.starts_with(&mount.mount_point));
    let source = above.max_by_key(|mount| mount.mount_point.as_os_str().len())?.mount_source?;
    Some(fs::metadata(source).ok()?.rdev()).filter(|&id| major(id) != 0)
}

/// The rate applies to reads and to writes alike.
fn limit(cgroup: &Cgroup, device: &str, rate: Option<Transfers>) -> io::Result<()> {
    let (hierarchy, folder) = cgroup.io_folder().ok_or(io::ErrorKind::Unsupported)?;
    let none = if hierarchy == Hierarchy::V2 { "max" } else { "0" };
    let text = |value: Option<u64>| value.map_or(none.into(), |it| it.to_string());
    let (bytes, requests) = (text(rate.map(|it| it.bytes)), text(rate.map(|it| it.requests)));
    match hierarchy {
        Hierarchy::V2 => fs::write(
            folder.join("io.max"),
            format!("{device} rbps={bytes} wbps={bytes} riops={requests} wiops={requests}"),
        ),
        Hierarchy::Hybrid => (V1_LIMITS.iter().zip([&bytes, &bytes, &requests, &requests]))
            .try_for_each(|(name, value)| {
                fs::write(folder.join(v1_file(name)), format!("{device} {value}"))
            }),
    }
}

/// Removes any limit, such as one that the last daemon has left.
pub(crate) fn lift_limits(cgroup: &Cgroup) {
    let Some((hierarchy, folder)) = cgroup.io_folder() else {
        return;
    };
    let name = if hierarchy == Hierarchy::V2 { "io.max".into() } else { v1_file(V1_LIMITS[0]) };
    let text = fs::read_to_string(folder.join(name)).unwrap_or_default();
    for device in text.lines().filter_map(|row| row.split(' ').next()) {
        // This fails only if the cgroup or the device is gone.
        let _ = limit(cgroup, device, None);
    }
}

fn v1_file(limit: &str) -> String {
    format!("blkio.throttle.{limit}_device")
}
