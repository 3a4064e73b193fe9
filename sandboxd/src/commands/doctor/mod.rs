//! `sandboxd doctor`. It checks the host, and then tries a sandbox, so it fails if `serve` would.

mod benchmarks;
mod checks;
mod facts;
mod trial;

use std::fmt::Display;
use std::fs::File;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};
use sandboxd_cluster::probe_bucket;
use sandboxd_jail::{apparmor, landlock_version};
use sandboxd_runtime::{Choice, Host, Program, Selection};
use sandboxd_store::Store;
use serde_json::{Value, json};

use super::serve::CONTAINER_HINT;
use super::{print, require_root, single_thread};
use crate::config::{Config, HostOptions};
use crate::logging::LogFormat;

/// Building the images takes minutes, so that shows. What a daemon would say of its sandboxes
/// doesn't.
const LOG_FILTER: &str = "error,guest_image=info,pmem_base=info,sandboxd_runtime=info,netlink=off";

#[derive(Debug, clap::Args)]
pub struct Doctor {
    #[command(flatten)]
    options: HostOptions,
    /// Only look at the host: download nothing, and start no sandbox
    #[arg(long, conflicts_with = "report")]
    quick: bool,
    /// Also measure start times and density, and write those and the host's facts to a JSON file
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "sandboxd-report.json")]
    report: Option<PathBuf>,
    /// How many sandboxes the report starts at once
    #[arg(long, requires = "report", default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..=1000))]
    sandboxes: u32,
}

/// Prints each line as it comes.
#[derive(Default)]
struct Findings {
    failed: bool,
    lines: Vec<Value>,
}

impl Findings {
    fn add(&mut self, verdict: &str, name: &str, text: String) {
        println!(
            "{verdict:5} {name:17} {}",
            text.lines().map(print::inert).collect::<Vec<_>>().join("\n")
        );
        self.lines.push(json!({"check": name, "verdict": verdict, "text": text}));
    }

    /// Something that sandboxd can do without.
    fn optional(&mut self, name: &str, found: Result<impl Display, impl Display>) {
        match found {
            Ok(what) => self.add("ok", name, what.to_string()),
            Err(why) => self.add("no", name, format!("{why:#}")),
        }
    }

    fn required(&mut self, name: &str, found: Result<impl Display>) {
        self.failed |= found.is_err();
        match found {
            Ok(what) => self.add("ok", name, what.to_string()),
            Err(why) => self.add("FAIL", name, format!("{why:#}")),
        }
    }
}

impl Doctor {
    pub fn run(self) -> Result<ExitCode> {
        let (config, mut findings) = (self.options.load()?, Findings::default());
        // A path that can't be written should fail before the minutes of work.
        let create = |path: &PathBuf| {
            File::create(path).with_context(|| format!("writing {}", path.display()))
        };
        let report = self.report.as_ref().map(create).transpose()?;
        LogFormat::Text.install_with(LOG_FILTER, None);
        let is_root = require_root().is_ok();
        let host = match is_root && !self.quick {
            true => config.host(),
            false => Host::probe().cached(&config.cache(), &config.cloud_hypervisor),
        };
        let selection = look(&config, &host, is_root, &mut findings)?;

        let (facts, mut measured) = (facts::of_host(&config), Value::Null);
        match &selection {
            _ if self.quick => println!("\nNo sandbox was tried, because of --quick."),
            Some(selection) if !findings.failed => {
                let count = report.is_some().then_some(self.sandboxes);
                measured = trial::run(config, &host, selection, count, &mut findings)?;
            }
            _ => println!("\nNo sandbox was tried, because a check has failed."),
        }
        if selection.is_some_and(|selection| selection.is_emulated()) {
            println!(
                "\nEmulation is for development: it is slow, and QEMU does not count it as a \
                 security boundary.\nOr else, {CONTAINER_HINT}."
            );
        }
        if let Some((file, path)) = report.zip(self.report) {
            let report = json!({
                "format": 1,
                "version": env!("CARGO_PKG_VERSION"),
                "host": facts,
                "checks": findings.lines,
                "benchmarks": measured,
            });
            serde_json::to_writer_pretty(file, &report)?;
            println!("\nThe report is in {}. Nothing has been sent anywhere.", path.display());
        }
        Ok(if findings.failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }
}

/// Returns the runtime that would be used, if any would.
fn look(
    config: &Config,
    host: &Host,
    is_root: bool,
    findings: &mut Findings,
) -> Result<Option<Selection>> {
    let describe = |program: &Program| format!("{} at {}", program.version, program.path.display());
    let kvm_fix = match is_root {
        true => "turn on virtualization in the firmware, or nested virtualization in the cloud",
        false => "the daemon runs as root, so ask again with sudo",
    };
    let kvm = host.kvm.as_ref().map(|()| "a VM can be created");
    findings.optional("KVM", kvm.map_err(|why| format!("{why}; {kvm_fix}")));
    findings.optional("Cloud Hypervisor", host.cloud_hypervisor.as_ref().map(describe));
    let fix = |why| format!("{why}; if QEMU is needed, Debian's is fetched into the cache");
    findings.optional("QEMU", host.qemu.as_ref().map(describe).map_err(fix));
    findings.optional("CRIU", checks::criu(config));
    findings.optional("DAX", checks::dax());
    let no_landlock = "jails go without it; add landlock to the kernel's lsm= list";
    let landlock = landlock_version().map(|version| format!("version {version}"));
    findings.optional("Landlock", landlock.ok_or(no_landlock));
    if config.browser.browsers > 0 {
        findings.optional("Chromium", checks::chromium(config));
    }
    findings.optional("images", checks::images(config));

    let no_root = anyhow!("the daemon and some checks need it; use sudo");
    findings.required("root", is_root.then_some("yes").ok_or(no_root));
    findings.required("cgroups", checks::cgroups(config));
    findings.required("programs", checks::programs());
    if is_root {
        findings.required("network", checks::network());
        if config.runtime == Choice::Container || config.builds.in_containers {
            findings.required("containers", checks::containers());
        }
        findings.required("data folder", checks::data_folder(&config.data_dir));
        if apparmor::restricts_user_namespaces() && config.browser.browsers > 0 {
            let loaded = apparmor::load_browser_profile();
            findings.required(
                "AppArmor",
                loaded.map(|()| "a profile lets browsers build their sandbox"),
            );
        }
    }
    if let Some(url) = &config.database_url {
        let tokio = single_thread()?;
        let version = tokio.block_on(Store::probe(url)).map_err(anyhow::Error::from);
        findings.required("database", version.map(|version| format!("PostgreSQL {version}")));
        let listed = tokio.block_on(probe_bucket(&config.s3));
        findings.required("bucket", listed.map(|()| "it can be listed; no write was tried"));
        let fuse = File::open("/dev/fuse").context("opening /dev/fuse; try `modprobe fuse`");
        findings.required("FUSE", fuse.map(|_| "other nodes' pages can come on demand"));
    }
    let selection = host.select(config.runtime);
    let selection = selection.and_then(|it| it.offering(config.start.restore, config.start.root));
    findings.required("runtime", selection.as_ref().map_err(|error| anyhow!("{error:#}")));
    for why in selection.iter().flat_map(Selection::check_kernel) {
        findings.required("kernel settings", Err::<&str, _>(anyhow!(why)));
    }
    Ok(selection.ok())
}
