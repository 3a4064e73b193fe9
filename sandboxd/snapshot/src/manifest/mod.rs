//! `template.json`: the properties that were fixed when a template was saved.

mod cpu;

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    /// The version of this file and of the folder around it.
    pub format: u32,
    pub shape: Shape,
    pub hypervisor: Hypervisor,
    pub agent: Agent,
    pub memory: Memory,
    #[serde(default, skip_serializing_if = "Root::is_pmem")]
    pub root: Root,
    /// The files of the root's devices, lowest layer first.
    pub layers: Vec<String>,
    /// If this is set, a VM's layers are partitions of one device, which has at least this size.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub layer_device_mib: Option<u32>,
    /// Whether the layers are an image's, which no build has prepared. The saved guest has not
    /// mounted them, so it fits any others too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_image: bool,
    /// The file of the device after those, which has the kernel's modules. Only a VM has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub modules: Option<String>,
    /// The ids of the frozen volumes whose images are the devices after that.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub datasets: Vec<String>,
    /// What lies under each clone's overlay.
    pub disk: Disk,
    pub defaults: Defaults,
    #[serde(default)]
    pub recipe: Recipe,
    /// Whether it is only for running a build's steps. Such a template is never saved.
    #[serde(skip)]
    pub is_for_build: bool,
    /// If this is set, the first layer is Buildah's, and is the whole root. The others belong to
    /// images, of which each has so many. Such a template is never saved either.
    #[serde(skip)]
    pub buildah_images: Option<Vec<usize>>,
}

/// The shell commands that bring a guest from its boot to the state that was saved. With them, the
/// template can be saved again in another size or on another hypervisor.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recipe {
    /// The user that runs `start` and `ready`, and its folder, if they differ from the defaults.
    pub user: Option<String>,
    pub workdir: Option<String>,
    /// A command that is still running when the template is saved.
    pub start: Option<String>,
    /// A command that is retried until it succeeds, before the template is saved.
    pub ready: Option<String>,
    /// A command that imitates a typical first request. It runs in each standby, and to record the
    /// working set.
    #[serde(rename = "rehearsal")]
    pub warm_up: Option<String>,
    /// Variables for `start`, for its `ready`, and for the builds that start from this template.
    /// Sandboxes' other commands don't get them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
    /// Whether the guest boots systemd, before `start` runs.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub systemd: bool,
}

/// A guest's size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    pub cpus: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
}

/// Identifies the machine that saved some device state, which loads only into a compatible one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hypervisor {
    /// `cloud-hypervisor`, `qemu`, or `container`, whose version is CRIU's.
    pub name: String,
    pub version: String,
    /// A versioned name for the machine type and its set of devices.
    pub machine: String,
    /// False when the CPU is emulated, and for a container.
    pub kvm: bool,
    /// The host's CPU flags under KVM; the name of the emulated model otherwise.
    pub cpu: Vec<String>,
    /// Under KVM, the registers of CPUID that list a guest's features, by names like `7.0.ebx`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub cpuid: BTreeMap<String, u32>,
    /// The patches from `hypervisor-patches/` that it has. State loads with or without them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub patches: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Agent {
    pub protocol: u32,
    pub envd_version: String,
}

/// How a clone gets its memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Memory {
    /// The clone maps the memory file copy-on-write.
    #[default]
    Mmap,
    /// The hypervisor reads the memory from its own full snapshot. This is the benchmarks'
    /// baseline.
    Copy,
    /// Like `Copy`, but each page is read when it is first touched. Only Cloud Hypervisor supports
    /// this.
    Lazy,
}

/// How a guest gets its files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Root {
    /// The guest maps the layers, and its writable disk bypasses the host's page cache.
    #[default]
    Pmem,
    /// The layers and the disk are block devices, which both the guest and the host cache. This is
    /// the benchmarks' baseline.
    Block,
}

impl Root {
    pub fn is_pmem(&self) -> bool {
        *self == Self::Pmem
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Disk {
    pub file: String,
    /// `raw` or `qcow2`.
    pub format: String,
}

/// What a command gets unless it says otherwise.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Defaults {
    pub user: String,
    pub workdir: Option<String>,
    pub env: BTreeMap<String, String>,
}

impl Recipe {
    /// Whether processes other than the agent run in the saved guest.
    pub fn starts_processes(&self) -> bool {
        self.start.is_some() || self.systemd
    }
}

impl Shape {
    pub fn memory_bytes(self) -> u64 {
        u64::from(self.memory_mib) << 20
    }

    pub(crate) fn pages(self) -> u64 {
        self.memory_bytes() / crate::page::PAGE
    }

    pub fn disk_bytes(self) -> u64 {
        u64::from(self.disk_mib) << 20
    }
}

/// How a sandbox is isolated from the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Isolation {
    Vm,
    Container,
}

impl Isolation {
    pub const CONTAINER_RUNTIME: &str = "container";

    pub fn of(runtime: &str) -> Self {
        if runtime == Self::CONTAINER_RUNTIME { Self::Container } else { Self::Vm }
    }
}

impl Hypervisor {
    pub fn isolation(&self) -> Isolation {
        Isolation::of(&self.name)
    }

    pub fn is_emulated(&self) -> bool {
        !self.kvm && self.isolation() == Isolation::Vm
    }

    /// Checks that state saved by this hypervisor can be loaded by `here`. The error says why not.
    pub fn fits(&self, here: &Self) -> Result<()> {
        let describe = |it: &Self| {
            format!(
                "{} {} ({}, {})",
                it.name,
                it.version,
                it.machine,
                match (it.kvm, it.is_emulated()) {
                    (true, _) => "KVM",
                    (_, true) => "emulated",
                    _ => "native",
                }
            )
        };
        let major =
            |it: &Self| it.version.split('.').next().and_then(|major| major.parse::<u32>().ok());
        ensure!(
            (&self.name, &self.machine, self.kvm) == (&here.name, &here.machine, here.kvm)
                && major(self) <= major(here),
            "it was saved by {}, and this host runs {}",
            describe(self),
            describe(here)
        );
        let missing = cpu::missing(self, here);
        ensure!(
            missing.is_empty(),
            "it needs CPU features that this host lacks: {}",
            missing.join(", ")
        );
        Ok(())
    }
}

impl Manifest {
    /// Format 2 has added `modules`, and a recipe's `env` and `systemd`. Format 3 has added
    /// `datasets`, `layer_device_mib`, `is_image`, an agent that mounts volumes, and a VM's disk that can grow.
    pub const FORMAT: u32 = 3;

    pub fn mounts_volumes(&self) -> bool {
        self.format >= 3
    }

    pub(crate) fn has_growable_disk(&self) -> bool {
        self.format >= 3
    }

    /// The files of a VM's read-only devices, in the order in which its agent expects them.
    pub fn images(&self) -> impl Iterator<Item = String> {
        self.root_devices().into_iter().chain(self.modules.clone()).chain(self.dataset_files())
    }

    /// The files of the devices that have the layers.
    pub fn root_devices(&self) -> Vec<String> {
        match self.layer_device_mib {
            Some(_) => vec![crate::files::LAYER_DEVICE.into()],
            None => self.layers.clone(),
        }
    }

    pub fn dataset_files(&self) -> impl Iterator<Item = String> {
        self.datasets.iter().map(|id| format!("dataset-{id}.erofs"))
    }

    /// The index of the device that has this volume.
    pub fn device_of_dataset(&self, id: &str) -> Option<usize> {
        let index = self.datasets.iter().position(|it| it == id)?;
        Some(self.root_devices().len() + self.modules.iter().len() + index)
    }

    pub(crate) fn parse(json: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let Versioned { format } = serde_json::from_slice(json)?;
        ensure!(
            (1..=Self::FORMAT).contains(&format),
            "it has format {format}, and this sandboxd reads formats 1 to {}; upgrade sandboxd",
            Self::FORMAT
        );
        Ok(serde_json::from_slice(json)?)
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub const FORMAT_1: &[u8] = br#"{
            "format": 1,
            "shape": {"cpus": 2, "memory_mib": 512, "disk_mib": 10240},
            "hypervisor": {"name": "qemu", "version": "10.0.2", "machine": "m", "kvm": false, "cpu": ["max"]},
            "agent": {"protocol": 1, "envd_version": "0.6.4"},
            "memory": "mmap",
            "layers": ["layer0.erofs"],
            "disk": {"file": "disk.raw", "format": "raw"},
            "defaults": {"user": "user", "workdir": null, "env": {"LANG": "C.UTF-8"}}
        }"#;

    #[test]
    fn state_fits_the_same_machine_in_a_later_release_on_a_cpu_with_no_less() {
        let saved = Manifest::parse(FORMAT_1).unwrap().hypervisor;
        let refusal = |change: fn(&mut Hypervisor)| {
            let mut here = saved.clone();
            change(&mut here);
            saved.fits(&here).err().map(|error| error.to_string()).unwrap_or_default()
        };
        assert_eq!(refusal(|here| here.version = "11.1".into()), "");
        assert_eq!(refusal(|here| here.cpu.push("avx".into())), "");
        assert!(refusal(|here| here.version = "9.2".into()).contains("runs qemu 9.2"));
        assert!(refusal(|here| here.kvm = true).contains("KVM"));
        assert!(refusal(|here| here.cpu.clear()).ends_with("lacks: max"));
    }

    #[test]
    fn format_1_stays_readable() {
        let manifest = Manifest::parse(FORMAT_1).unwrap();
        assert_eq!((manifest.shape.memory_bytes(), manifest.memory), (512 << 20, Memory::Mmap));
        assert_eq!(manifest.root, Root::Pmem);
    }

    #[test]
    fn a_later_format_is_refused_by_its_number() {
        let error = Manifest::parse(br#"{"format": 4, "shape": "new"}"#).unwrap_err();
        assert!(error.to_string().contains("format 4"), "{error}");
    }
}
