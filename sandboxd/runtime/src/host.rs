//! What this host offers, and which runtime follows from that.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use guest_image::{Cache, Debian};
use kvm_ioctls::Kvm;
use sandboxd_snapshot::{Memory, Root};
use serde::Deserialize;

use crate::cloud_hypervisor::{self, CloudHypervisor};
use crate::container::{self, Container, ContainerSettings};
use crate::cpu::{self, Cpu};
use crate::qemu::{self, Qemu};
use crate::sysctl::{check_ptrace_scope, check_shmem_huge_pages};
use crate::version::version_of;
use crate::{Bundle, Download, Runtime};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum Choice {
    #[default]
    Auto,
    CloudHypervisor,
    Qemu,
    Container,
}

impl FromStr for Choice {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            cloud_hypervisor::NAME => Ok(Self::CloudHypervisor),
            qemu::NAME => Ok(Self::Qemu),
            container::NAME => Ok(Self::Container),
            _ => Err(format!(
                "there is no runtime '{name}'; use auto, cloud-hypervisor, qemu or container"
            )),
        }
    }
}

impl TryFrom<String> for Choice {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        name.parse()
    }
}

/// An installed hypervisor that is new enough.
#[derive(Clone, Debug)]
pub struct Program {
    pub path: PathBuf,
    pub version: String,
}

impl Program {
    /// The patches from `hypervisor-patches/` that this Cloud Hypervisor build has.
    pub fn patches(&self) -> Vec<String> {
        cloud_hypervisor::patches_of(std::slice::from_ref(&self.path)).unwrap_or_default()
    }

    fn find(name: &str, oldest: u32) -> Result<Self, String> {
        let path = which::which(name).map_err(|_| format!("no {name} is on PATH"))?;
        Self::at(path, oldest)
    }

    fn at(path: PathBuf, oldest: u32) -> Result<Self, String> {
        let version =
            version_of(std::slice::from_ref(&path)).map_err(|error| format!("{error:#}"))?;
        if version.split('.').next().and_then(|major| major.parse().ok()) < Some(oldest) {
            return Err(format!(
                "{} is version {version}, and {oldest} or later is needed",
                path.display()
            ));
        }
        Ok(Self { path, version })
    }
}

/// The virtualization support found on this host. Each error says why that part can't be used.
#[derive(Debug)]
pub struct Host {
    pub kvm: Result<(), String>,
    pub cloud_hypervisor: Result<Program, String>,
    pub qemu: Result<Program, String>,
}

#[derive(Debug)]
pub enum Selection {
    CloudHypervisor(Program),
    /// If no installed QEMU is new enough, Debian's is downloaded to the cache.
    Qemu {
        installed: Option<Program>,
        kvm: bool,
        why: String,
    },
    Container,
}

impl Host {
    pub fn probe() -> Self {
        Self {
            kvm: probe_kvm(),
            cloud_hypervisor: Program::find(cloud_hypervisor::NAME, cloud_hypervisor::OLDEST),
            qemu: Program::find(qemu::PROGRAM, qemu::OLDEST),
        }
    }

    /// Downloads Cloud Hypervisor if `choice` calls for it and PATH has no usable one. Blocks
    /// during the download.
    pub fn fetching(mut self, choice: Choice, cache: &Cache, download: &Download) -> Self {
        let is_wanted =
            choice == Choice::CloudHypervisor || choice == Choice::Auto && self.kvm.is_ok();
        if let (Err(why), true) = (&self.cloud_hypervisor, is_wanted) {
            let explain = |error| {
                format!(
                    "{why}, and it could not be fetched ({error:#}); set https_proxy, or \
                     cloud_hypervisor.url to a mirror, or install the file cloud-hypervisor-static \
                     of its release v53.0 as /usr/local/bin/cloud-hypervisor"
                )
            };
            let path = download.get(cache).map_err(explain);
            self.cloud_hypervisor = path.and_then(|it| Program::at(it, cloud_hypervisor::OLDEST));
        }
        self
    }

    /// Like [`Self::fetching`], but only looks in the cache, for commands that just inspect the
    /// host.
    pub fn cached(mut self, cache: &Cache, download: &Download) -> Self {
        self.cloud_hypervisor = self.cloud_hypervisor.or_else(|why| match download.cached(cache) {
            Some(path) => Program::at(path, cloud_hypervisor::OLDEST),
            None => {
                Err(format!("{why}; with KVM, `sandboxd prepare` or the first start fetches it"))
            }
        });
        self
    }

    /// The runtimes that `auto` may have chosen on this host earlier, and that are available
    /// without a download. They are needed to restore the snapshots that they saved.
    pub fn earlier_choices(&self, chosen: &Selection, cache: &Cache) -> Vec<Selection> {
        let accelerations = match chosen {
            _ if self.qemu.is_err() && !qemu::has_debians(cache) => &[][..],
            Selection::CloudHypervisor(_) => &[true, false],
            Selection::Qemu { kvm: true, .. } => &[false],
            _ => &[],
        };
        let qemu = |&kvm| Selection::Qemu {
            installed: self.qemu.clone().ok(),
            kvm,
            why: "it saved a snapshot".into(),
        };
        accelerations.iter().map(qemu).collect()
    }

    pub fn select(&self, choice: Choice) -> Result<Selection> {
        let why = match (choice, self.kvm.clone().and(self.cloud_hypervisor.clone())) {
            (Choice::Container, _) => return Ok(Selection::Container),
            (Choice::Qemu, _) => "it was asked for".to_owned(),
            (_, Ok(program)) => return Ok(Selection::CloudHypervisor(program)),
            (Choice::CloudHypervisor, Err(why)) => {
                bail!("Cloud Hypervisor can't run here: {why}; see `sandboxd doctor`")
            }
            (Choice::Auto, Err(why)) => why,
        };
        Ok(Selection::Qemu { installed: self.qemu.clone().ok(), kvm: self.kvm.is_ok(), why })
    }
}

impl Selection {
    pub fn is_emulated(&self) -> bool {
        matches!(self, Self::Qemu { kvm: false, .. })
    }

    /// Lists the host kernel's settings that would break this runtime's snapshots, each with its
    /// fix.
    pub fn check_kernel(&self) -> Vec<String> {
        let pages = matches!(self, Self::CloudHypervisor(_)).then(check_shmem_huge_pages);
        [check_ptrace_scope()].into_iter().chain(pages).filter_map(Result::err).collect()
    }

    /// Fails if this runtime doesn't support the given memory and root modes.
    pub fn offering(self, memory: Memory, root: Root) -> Result<Self> {
        if memory == Memory::Lazy {
            ensure!(
                matches!(self, Self::CloudHypervisor(_)) && std::fs::exists("/dev/userfaultfd")?,
                "start.restore = \"lazy\" needs Cloud Hypervisor, and /dev/userfaultfd"
            );
        }
        let is_container = matches!(self, Self::Container);
        ensure!(root.is_pmem() || !is_container, "start.root = \"block\" needs VMs");
        Ok(self)
    }

    /// Returns the VMM's bundle, or `None` for containers. Blocks on disk I/O and, the first time,
    /// perhaps on a download.
    pub fn bundle(&self, cache: &Cache, debian: &Debian) -> Result<Option<Bundle>> {
        let bundle = match self {
            Self::Container => return Ok(None),
            Self::CloudHypervisor(program) => {
                Bundle::of_host_program(cache, cloud_hypervisor::NAME, &program.path, &[])
            }
            Self::Qemu { installed: Some(program), .. } => {
                qemu::bundle_installed(cache, &program.path)
            }
            Self::Qemu { installed: None, .. } => qemu::bundle_debians(cache, debian),
        };
        bundle.map(Some)
    }

    /// Opens the runtime. `disk_mib` is the size that most disks have. Blocks like
    /// [`Self::bundle`].
    pub fn open(
        &self,
        cache: &Cache,
        debian: &Debian,
        containers: &ContainerSettings,
        disk_mib: u32,
    ) -> Result<Arc<dyn Runtime>> {
        let Some(bundle) = self.bundle(cache, debian)? else {
            return Ok(Arc::new(Container::open(cache, containers, disk_mib, cpu::flags()?)?));
        };
        let version = version_of(&bundle.command_line())?;
        Ok(match self {
            Self::Qemu { kvm, .. } => {
                Arc::new(Qemu::new(bundle, version, kvm.then(Cpu::under_kvm).transpose()?))
            }
            _ => Arc::new(CloudHypervisor::new(bundle, version, Cpu::under_kvm()?)?),
        })
    }
}

impl fmt::Display for Selection {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::CloudHypervisor(program) => {
                write!(f, "Cloud Hypervisor {} on KVM", program.version)?;
                match program.patches().join(", ") {
                    none if none.is_empty() => Ok(()),
                    patches => write!(f, ", with the patches {patches}"),
                }
            }
            Self::Container => write!(f, "containers, which share this host's kernel"),
            Self::Qemu { kvm: true, why, .. } => write!(f, "QEMU on KVM, because {why}"),
            Self::Qemu { kvm: false, why, .. } => {
                write!(f, "QEMU with an emulated CPU, because {why}")
            }
        }
    }
}

fn probe_kvm() -> Result<(), String> {
    let created = Kvm::new().and_then(|kvm| kvm.create_vm());
    created.map_err(|error| format!("/dev/kvm can't be used: {error}"))?;
    // Some clouds offer /dev/kvm through PVM, which runs only kernels that were built for it.
    if !cpu::flags().is_ok_and(|flags| flags.iter().any(|flag| flag == "vmx" || flag == "svm")) {
        return Err("/dev/kvm has no hardware virtualization (vmx or svm) behind it".into());
    }
    Ok(())
}
