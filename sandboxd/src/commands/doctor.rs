//! `sandboxd doctor`. It changes nothing, and fails if `serve` would.

use std::fmt::Display;
use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use guest_image::{BASE, Kernel};
use pmem_base::tool;
use rustix::fs::OFlags;
use sandboxd_cluster::probe_bucket;
use sandboxd_container::open_loop_control;
use sandboxd_jail::{Hierarchy, landlock_version};
use sandboxd_net::Namespace;
use sandboxd_runtime::{Choice, Criu, Host, Program};
use sandboxd_store::Store;

use super::serve::CONTAINER_HINT;
use super::single_thread;
use crate::config::{Config, HostOptions};

#[derive(Default)]
struct Report {
    failed: bool,
}

impl Report {
    /// Something that sandboxd can do without.
    fn optional(&self, name: &str, found: Result<impl Display, impl Display>) {
        match found {
            Ok(what) => println!("ok    {name:17} {what}"),
            Err(why) => println!("no    {name:17} {why}"),
        }
    }

    fn required(&mut self, name: &str, found: Result<impl Display>) {
        match found {
            Ok(what) => println!("ok    {name:17} {what}"),
            Err(why) => {
                println!("FAIL  {name:17} {why:#}");
                self.failed = true;
            }
        }
    }
}

pub fn run(options: &HostOptions) -> Result<ExitCode> {
    let config = options.load()?;
    let (host, mut report) = (Host::probe(), Report::default());
    let describe = |program: &Program| format!("{} at {}", program.version, program.path.display());

    let kvm_fix = match rustix::process::geteuid().is_root() {
        true => "turn on virtualization in the firmware, or nested virtualization in the cloud",
        false => "the daemon runs as root, so ask again with sudo",
    };
    report.optional(
        "KVM",
        host.kvm
            .as_ref()
            .map(|()| "a VM can be created")
            .map_err(|why| format!("{why}; {kvm_fix}")),
    );
    let fix = |why| format!("{why}; for production, put release 53 or later on PATH");
    report.optional("Cloud Hypervisor", host.cloud_hypervisor.as_ref().map(describe).map_err(fix));
    let fix = |why| format!("{why}; if QEMU is needed, Debian's is fetched into the cache");
    report.optional("QEMU", host.qemu.as_ref().map(describe).map_err(fix));
    report.optional("CRIU", criu(&config));
    report.optional("DAX", dax());
    let no_landlock = "jails go without it; add landlock to the kernel's lsm= list";
    report.optional(
        "Landlock",
        landlock_version().map(|version| format!("version {version}")).ok_or(no_landlock),
    );
    report.optional("images", images(&config));

    let is_root = rustix::process::geteuid().is_root();
    report.required(
        "root",
        is_root
            .then_some("yes")
            .ok_or(anyhow::anyhow!("the daemon and some checks need it; use sudo")),
    );
    report.required("cgroups", cgroups(&config));
    report.required("programs", programs());
    if is_root {
        report.required("network", network());
        if config.runtime == Choice::Container || config.builds.in_containers {
            report
                .required("loop devices", open_loop_control().map(|_| "containers can have disks"));
        }
        report.required("data folder", data_folder(&config.data_dir));
    }
    if let Some(url) = &config.database_url {
        let tokio = single_thread()?;
        let version = tokio.block_on(Store::probe(url));
        report.required("database", version.map(|version| format!("PostgreSQL {version}")));
        let listed = tokio.block_on(probe_bucket(&config.s3));
        report.required("bucket", listed.map(|()| "it can be listed; no write was tried"));
        let fuse = File::open("/dev/fuse").context("opening /dev/fuse; try `modprobe fuse`");
        report.required("FUSE", fuse.map(|_| "other nodes' pages can come on demand"));
    }
    let selection = host
        .select(config.runtime)
        .and_then(|it| it.offering(config.start.restore, config.start.root));
    let is_emulated = selection.as_ref().is_ok_and(|selection| selection.is_emulated());
    report.required("runtime", selection);
    if is_emulated {
        println!(
            "\nEmulation is for development: it is slow, and QEMU does not count it as a security \
             boundary.\nOr else, {CONTAINER_HINT}."
        );
    }
    Ok(if report.failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn cgroups(config: &Config) -> Result<&'static str> {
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

fn criu(config: &Config) -> Result<String, String> {
    let without = "without it, containers can't be paused, forked or kept warm";
    match Criu::cached(&config.cache(), &config.container.criu_source) {
        Some(Ok(criu)) => Ok(format!("{} works on this kernel", criu.version)),
        Some(Err(error)) => Err(format!("{error:#}; {without}")),
        None => Err(format!(
            "not fetched; `sandboxd prepare --runtime container` does that, or says why it can't; {without}"
        )),
    }
}

fn dax() -> Result<String, &'static str> {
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

fn images(config: &Config) -> Result<String, String> {
    let (cache, folder) = (config.cache(), config.cache_dir.display());
    if [Kernel::cache_key(), BASE.cache_key()].iter().all(|key| cache.path(key).exists()) {
        return Ok(format!("cached in {folder}"));
    }
    Err(format!("not in {folder} yet; `sandboxd prepare` or the first start builds them"))
}

fn programs() -> Result<&'static str> {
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
fn network() -> Result<&'static str> {
    single_thread()?
        .block_on(async { Namespace::create(&tool::find("nft")?).await?.plug_in().await })?;
    Ok("namespaces, taps and tproxy work")
}

fn data_folder(path: &Path) -> Result<String> {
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
