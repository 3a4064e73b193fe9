//! Cloud Hypervisor, unmodified, on KVM.
//!
//! A template boots with its memory in a shared mapping of a file, which a snapshot then skips.
//! In the saved configuration that mapping is made private, so a clone maps the file
//! copy-on-write. Every jail has the same paths, so one configuration serves all clones.

mod api;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use async_trait::async_trait;
use sandboxd_jail::{Jailed, ReadySlot, inside};
use sandboxd_snapshot::{Hypervisor, Memory, Template, files};
use serde_json::{Value, json};

use self::api::Api;
use crate::spec::{self, OVERLAY, in_slot, in_template};
use crate::{Bundle, Runtime, Vm};

pub(crate) const NAME: &str = "cloud-hypervisor";
pub(crate) const OLDEST: u32 = 53;
/// The version of our set of devices.
const MACHINE: &str = "x86_64/1";

#[derive(Debug)]
pub(crate) struct CloudHypervisor {
    bundle: Bundle,
    hypervisor: Hypervisor,
}

pub(crate) fn control(jailed: Jailed) -> Vm {
    Vm { jailed, monitor: Box::new(Api::default()) }
}

impl CloudHypervisor {
    pub fn new(bundle: Bundle, version: String, cpu: Vec<String>) -> Self {
        let hypervisor =
            Hypervisor { name: NAME.into(), version, machine: MACHINE.into(), kvm: true, cpu };
        Self { bundle, hypervisor }
    }

    async fn start(
        &self,
        slot: ReadySlot,
        template: &Template,
        mut options: Vec<(&str, String)>,
    ) -> Result<Jailed> {
        options.push(("--api-socket", format!("fd={}", inside::CONTROL_FD)));
        let launch = spec::launch(&self.bundle.program, spec::arguments(options), template);
        slot.launch(launch).await
    }
}

#[async_trait]
impl Runtime for CloudHypervisor {
    fn hypervisor(&self) -> &Hypervisor {
        &self.hypervisor
    }

    fn root(&self) -> &Path {
        &self.bundle.root
    }

    async fn boot(&self, slot: ReadySlot, template: &Template) -> Result<Vm> {
        let manifest = &template.manifest;
        let (disk, size) = (&manifest.disk, manifest.shape.memory_bytes());
        let mut options = vec![
            ("--kernel", in_template(files::KERNEL)),
            ("--initramfs", in_template(files::INITRAMFS)),
            ("--cmdline", spec::kernel_command_line(manifest)),
            ("--cpus", format!("boot={},nested=off", manifest.shape.cpus)),
            (
                "--disk",
                format!("path={},direct=on,image_type={}", in_slot(&disk.file), disk.format),
            ),
            ("--net", format!("id=net,fd={},mac={}", inside::TAP_FD, spec::guest_mac())),
            ("--serial", "tty".into()),
            ("--console", "off".into()),
        ];
        match manifest.memory {
            Memory::Copy => options.push(("--memory", format!("size={size}"))),
            Memory::Mmap => options.extend([
                ("--memory", "size=0".into()),
                (
                    "--memory-zone",
                    format!("id=ram,size={size},file={},shared=on", in_slot(files::MEMORY)),
                ),
            ]),
        }
        // With discard_writes the file is opened read-only and mapped privately.
        let layers = manifest
            .layers
            .iter()
            .map(|name| ("", format!("file={},discard_writes=on", in_template(name))));
        options.push(("--pmem", String::new()));
        options.extend(layers);
        self.start(slot, template, options).await.map(control)
    }

    fn adapt_state(&self, template: &Template) -> Result<()> {
        let path = template.folder.join(files::STATE).join("config.json");
        let mut config: Value = serde_json::from_slice(&fs::read(&path)?)?;
        let mut changes = vec![
            ("/disks/0/path", json!(in_slot(OVERLAY))),
            ("/disks/0/image_type", json!("Qcow2")),
            ("/disks/0/backing_files", json!(true)),
            // A guest that resets would be booted anew, with no identity. With no kernel to load,
            // the VMM exits.
            ("/payload/kernel", json!("/the-guest-rebooted")),
        ];
        if template.manifest.memory == Memory::Mmap {
            changes.push(("/memory/zones/0/file", json!(in_template(files::MEMORY))));
            changes.push(("/memory/zones/0/shared", json!(false)));
        }
        for (pointer, value) in changes {
            *config
                .pointer_mut(pointer)
                .with_context(|| format!("{} has no {pointer}", path.display()))? = value;
        }
        Ok(fs::write(path, serde_json::to_vec(&config)?)?)
    }

    async fn restore(&self, slot: ReadySlot, template: &Template) -> Result<Vm> {
        spec::create_overlay(&slot, &template.manifest)?;
        let source = format!(
            "source_url=file://{},net_fds=[net@[{}]]",
            in_template(files::STATE),
            inside::TAP_FD
        );
        let (api, jailed) =
            (Api::default(), self.start(slot, template, vec![("--restore", source)]).await?);
        let vm = Vm { jailed, monitor: Box::new(api.clone()) };
        vm.watching(api.wait_for_vm(&vm.jailed)).await?;
        Ok(vm)
    }
}
