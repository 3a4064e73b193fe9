//! What the host has. None of these changes anything.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::Result;
use browser_pool::Chromium;
use guest_image::{BASE, Kernel};
use pmem_base::tool;
use rustix::fs::OFlags;
use sandboxd_container::open_loop_control;
use sandboxd_jail::Hierarchy;
use sandboxd_net::Namespace;
use sandboxd_runtime::{Choice, Criu};

use crate::commands::single_thread;
use crate::config::Config;

pub fn cgroups(config: &Config) -> Result<&'static str> {
    if Hierarchy::detect()? == Hierarchy::V2 {
        return Ok("v2");
    }
    let has_containers = config.runtime == Choice::Container || config.builds.in_containers;
    anyhow::ensure!(
        fs::exists("/sys/fs/cgroup/unified/cgroup.procs")?
            || !(has_containers || config.database_url.is_some()),
        "containers and clusters need v2 as well; mount it at /sys/fs/cgroup/unified"
    );
    Ok("hybrid, with the controllers on v1")
}

pub fn criu(config: &Config) -> Result<String, String> {
    let without = "without it, containers can't be paused, forked or kept warm";
    match Criu::cached(&config.cache(), &config.container.criu_source) {
        Some(Ok(criu)) => Ok(format!("{} works on this kernel", criu.version)),
        Some(Err(error)) => Err(format!("{error:#}; {without}")),
        None => Err(format!(
            "not fetched; `sandboxd prepare --runtime container` does that, or says why it can't; {without}"
        )),
    }
}

pub fn dax() -> Result<String, &'static str> {
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
    let with_dax = mounts.lines().filter_map(|line| {
        let fields: Vec<_> = line.split(' ').collect();
        fields
            .get(3)?
            .split(',')
            .any(|option| matches!(option, "dax" | "dax=always"))
            .then(|| fields[1])
    });
    match with_dax.collect::<Vec<_>>().join(", ") {
        none if none.is_empty() => {
            Err("no file system is mounted with dax; templates are shared through the page cache")
        }
        paths => Ok(format!("mounted at {paths}")),
    }
}

pub fn images(config: &Config) -> Result<String, String> {
    let (cache, folder) = (config.cache(), config.cache_dir.display());
    if [Kernel::cache_key(), BASE.cache_key()].iter().all(|key| cache.path(key).exists()) {
        return Ok(format!("cached in {folder}"));
    }
    Err(format!("not in {folder} yet; `sandboxd prepare` or the first start builds them"))
}

pub fn chromium(config: &Config) -> Result<String> {
    // Debian brings security fixes every week or two.
    const OLD_DAYS: u64 = 30;
    let Some(chromium) = Chromium::cached(&config.cache())? else {
        return Ok("it is fetched at its first use".into());
    };
    let days = chromium.built.elapsed().unwrap_or_default().as_secs() / 86_400;
    anyhow::ensure!(
        days <= OLD_DAYS,
        "it is {days} days old, and may lack security fixes; run `sandboxd prepare --update-browser`"
    );
    Ok(format!("{days} days old"))
}

pub fn programs() -> Result<&'static str> {
    let missing: Vec<_> =
        tool::TOOLS.iter().filter(|(name, _)| tool::find(name).is_err()).collect();
    let (names, mut packages): (Vec<_>, Vec<_>) = missing.into_iter().copied().unzip();
    packages.sort_unstable();
    packages.dedup();
    anyhow::ensure!(
        names.is_empty(),
        "missing {}; run `apt-get install {}`",
        names.join(", "),
        packages.join(" ")
    );
    Ok("all are installed")
}

/// Builds what a slot has, and drops it.
pub fn network() -> Result<&'static str> {
    single_thread()?
        .block_on(async { Namespace::create(&tool::find("nft")?).await?.create_tap().await })?;
    Ok("namespaces, taps and tproxy work")
}

pub fn data_folder(path: &Path) -> Result<String> {
    let path = std::path::absolute(path)?;
    let existing = path.ancestors().find(|folder| folder.exists()).unwrap_or(&path);
    let flags = (OFlags::DIRECT | OFlags::TMPFILE).bits().cast_signed();
    File::options().write(true).custom_flags(flags).open(existing).map_err(|error| {
        anyhow::anyhow!(
            "{} can't hold disks opened with O_DIRECT ({error}); put it on ext4 or XFS",
            existing.display()
        )
    })?;
    let space = rustix::fs::statvfs(existing)?;
    Ok(format!(
        "{} takes O_DIRECT, and has {} GiB free",
        path.display(),
        (space.f_bavail * space.f_frsize) >> 30
    ))
}

pub fn containers() -> Result<&'static str> {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let version: Vec<u32> = release.split(['.', '-']).map_while(|it| it.parse().ok()).collect();
    anyhow::ensure!(
        version >= vec![5, 19],
        "they need Linux 5.19 or later, for overlayfs on mounts with mapped ids; on Ubuntu 22.04, \
         install linux-generic-hwe-22.04"
    );
    open_loop_control().map(|_| "the kernel is new enough, and has loop devices")
}
