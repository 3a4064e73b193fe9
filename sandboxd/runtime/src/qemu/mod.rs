//! QEMU, on KVM or with an emulated CPU.
//!
//! A template boots with its memory in a shared mapping of a file, and is saved by a migration
//! that skips shared memory. A clone maps that file privately and loads the same stream.

mod install;
mod qmp;

use std::path::Path;

use anyhow::Result;
use async_trait::async_trait;
use sandboxd_jail::{Jailed, ReadySlot, inside};
use sandboxd_snapshot::{Hypervisor, Memory, Template, files};

pub(crate) use self::install::{bundle_debians, bundle_installed};
use self::qmp::Qmp;
use crate::spec::{self, OVERLAY, in_slot, in_template};
use crate::{Bundle, Runtime, Vm, bundle};

pub(crate) const NAME: &str = "qemu";
pub(crate) const PROGRAM: &str = "qemu-system-x86_64";
/// Earlier ones open the memory file for writing, and emulate some instructions wrongly.
pub(crate) const OLDEST: u32 = 10;
/// QEMU's machine type, and after the slash the version of our set of devices.
const MACHINE: &str = "pc-i440fx-10.0/2";
const EMULATED_CPU: &str = "max";

#[derive(Debug)]
pub(crate) struct Qemu {
    bundle: Bundle,
    hypervisor: Hypervisor,
}

#[derive(Clone, Copy, PartialEq)]
enum Start {
    Boot,
    Restore,
}

pub(crate) fn control(jailed: Jailed) -> Vm {
    Vm { jailed, monitor: Box::new(Qmp::default()) }
}

impl Qemu {
    /// With `host_cpu`, it runs on KVM.
    pub fn new(bundle: Bundle, version: String, host_cpu: Option<Vec<String>>) -> Self {
        let hypervisor = Hypervisor {
            name: NAME.into(),
            version,
            machine: MACHINE.into(),
            kvm: host_cpu.is_some(),
            cpu: host_cpu.unwrap_or_else(|| vec![EMULATED_CPU.into()]),
        };
        Self { bundle, hypervisor }
    }

    async fn start(&self, slot: ReadySlot, template: &Template, start: Start) -> Result<Jailed> {
        let arguments = spec::arguments(options(template, start)?);
        slot.launch(spec::launch(&self.bundle.program, arguments, template)).await
    }
}

#[async_trait]
impl Runtime for Qemu {
    fn hypervisor(&self) -> &Hypervisor {
        &self.hypervisor
    }

    fn root(&self) -> &Path {
        &self.bundle.root
    }

    async fn boot(&self, slot: ReadySlot, template: &Template) -> Result<Vm> {
        self.start(slot, template, Start::Boot).await.map(control)
    }

    async fn restore(&self, slot: ReadySlot, template: &Template) -> Result<Vm> {
        spec::create_overlay(&slot, &template.manifest)?;
        let qmp = Qmp::default();
        let vm = Vm {
            jailed: self.start(slot, template, Start::Restore).await?,
            monitor: Box::new(qmp.clone()),
        };
        vm.watching(qmp.load(&vm.jailed, &in_template(files::STATE))).await?;
        Ok(vm)
    }
}

fn options(template: &Template, start: Start) -> Result<Vec<(&'static str, String)>> {
    let manifest = &template.manifest;
    let (machine, _) = MACHINE.split_once('/').expect("it has both parts");
    let (accelerator, cpu) = if manifest.hypervisor.kvm {
        ("kvm", "host,-vmx,-svm")
    } else {
        // A smaller cache of translated code makes Python several times slower.
        ("tcg,tb-size=64", EMULATED_CPU)
    };
    let layer_sizes =
        manifest.layers.iter().map(|name| Ok(template.folder.join(name).metadata()?.len()));
    let layer_sizes = layer_sizes.collect::<Result<Vec<u64>>>()?;
    let size = manifest.shape.memory_bytes();
    let address_space =
        size + layer_sizes.iter().map(|size| size.next_multiple_of(1 << 30)).sum::<u64>();

    let memory = match (manifest.memory, start) {
        (Memory::Copy, _) => "memory-backend-ram".into(),
        (Memory::Mmap, Start::Boot) => {
            format!("memory-backend-file,mem-path={},share=on", in_slot(files::MEMORY))
        }
        // Opened read-only, yet writable to the guest.
        (Memory::Mmap, Start::Restore) => {
            format!(
                "memory-backend-file,mem-path={},share=off,readonly=on,rom=off",
                in_template(files::MEMORY)
            )
        }
    };
    let mut options = vec![
        ("-nodefaults", String::new()),
        ("-no-user-config", String::new()),
        ("-no-reboot", String::new()),
        ("-display", "none".into()),
        ("-L", bundle::FIRMWARE.into()),
        (
            "-sandbox",
            "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny".into(),
        ),
        // Linux leaves the HPET's periodic timer behind, which would wake QEMU 250 times a second.
        (
            "-machine",
            format!(
                "{machine},memory-backend=ram,smm=off,hpet=off,vmport=off,i8042=off,usb=off,dump-guest-core=off,mem-merge=off"
            ),
        ),
        ("-accel", accelerator.into()),
        ("-cpu", cpu.into()),
        ("-smp", manifest.shape.cpus.to_string()),
        ("-m", format!("{size}B,maxmem={address_space}B")),
        ("-object", format!("{memory},id=ram,size={size}")),
        ("-object", "main-loop,id=loop,thread-pool-max=16".into()),
        ("-serial", "stdio".into()),
        ("-chardev", format!("socket,id=qmp,fd={},server=on,wait=off", inside::CONTROL_FD)),
        ("-mon", "chardev=qmp,mode=control".into()),
        ("-netdev", format!("tap,id=net,fd={}", inside::TAP_FD)),
        (
            "-device",
            format!(
                "virtio-net-pci,netdev=net,mac={},romfile=,guest_announce=off",
                spec::guest_mac()
            ),
        ),
    ];
    for (index, (name, size)) in manifest.layers.iter().zip(layer_sizes).enumerate() {
        let file = format!("mem-path={},size={size},share=on,readonly=on", in_template(name));
        options.push(("-object", format!("memory-backend-file,id=layer{index},{file}")));
        options.push(("-device", format!("virtio-pmem-pci,memdev=layer{index}")));
    }

    let disk = &manifest.disk;
    let direct = |name| {
        format!("file.driver=file,file.filename={},file.aio=native,cache.direct=on", in_slot(name))
    };
    match start {
        Start::Boot => options.extend([
            ("-blockdev", format!("{},node-name=disk,{}", disk.format, direct(&disk.file))),
            ("-kernel", in_template(files::KERNEL)),
            ("-initrd", in_template(files::INITRAMFS)),
            ("-append", spec::kernel_command_line(manifest)),
        ]),
        Start::Restore => {
            let shared = format!(
                "file.driver=file,file.filename={},file.locking=off",
                in_template(&disk.file)
            );
            options.extend([
                ("-blockdev", format!("{},node-name=shared,read-only=on,{shared}", disk.format)),
                ("-blockdev", format!("qcow2,node-name=disk,backing=shared,{}", direct(OVERLAY))),
                // A boot by -kernel adds this ROM, and the stream expects it.
                ("-option-rom", "pvh.bin,bootindex=0".into()),
                ("-incoming", "defer".into()),
                ("-S", String::new()),
            ]);
        }
    }
    // By default, a full host disk would stop the VM without a word.
    options.push((
        "-device",
        "virtio-blk-pci,drive=disk,num-queues=1,werror=report,rerror=report".into(),
    ));
    Ok(options)
}
