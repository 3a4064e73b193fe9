//! QEMU's command line. A change to the guest's devices needs a new version in [`MACHINE`].

use anyhow::Result;
use sandboxd_jail::inside;
use sandboxd_snapshot::{Memory, Template, files};

use super::{EMULATED_CPU, MACHINE};
use crate::spec::{self, OVERLAY, in_slot, in_template};
use crate::{DISK_PATHS, MachineSpec, State, bundle};

/// Builds the options for one VM. `machine` is `None` for a template's own first boot.
pub fn options(
    template: &Template,
    machine: Option<&MachineSpec>,
    kvm: bool,
) -> Result<Vec<(&'static str, String)>> {
    let manifest = &template.manifest;
    let (chipset, _) = MACHINE.split_once('/').expect("it has both parts");
    let (accelerator, cpu) = if kvm {
        ("kvm", "host,-vmx,-svm")
    } else {
        // QEMU discards all translated code when this cache is full. Python and git together overflow
        // one of 64 MiB, and then run up to twice as slowly.
        ("tcg,tb-size=96", EMULATED_CPU)
    };
    let layer_sizes =
        manifest.images().map(|name| Ok(template.folder.join(name).metadata()?.len()));
    let layer_sizes = layer_sizes.collect::<Result<Vec<u64>>>()?;
    let size = manifest.shape.memory_bytes();
    let address_space =
        size + layer_sizes.iter().map(|size| size.next_multiple_of(1 << 30)).sum::<u64>();

    let memory = match (manifest.memory, machine) {
        (Memory::Copy | Memory::Lazy, _) => "memory-backend-ram".into(),
        (Memory::Mmap, None) => {
            format!("memory-backend-file,mem-path={},share=on", in_slot(files::MEMORY))
        }
        // Opened read-only, yet writable to the guest.
        (Memory::Mmap, Some(_)) => {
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
                "{chipset},memory-backend=ram,smm=off,hpet=off,vmport=off,i8042=off,usb=off,dump-guest-core=off,mem-merge=off"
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
    let mut block_layers = Vec::new();
    for (index, (name, size)) in manifest.images().zip(layer_sizes).enumerate() {
        if !manifest.root.is_pmem() {
            let file = format!("filename={},read-only=on,locking=off", in_template(&name));
            block_layers.push(("-blockdev", format!("file,node-name=layer{index},{file}")));
            block_layers.push(("-device", format!("virtio-blk-pci,drive=layer{index}")));
            continue;
        }
        let file = format!("mem-path={},size={size},share=on,readonly=on", in_template(&name));
        options.push(("-object", format!("memory-backend-file,id=layer{index},{file}")));
        options.push(("-device", format!("virtio-pmem-pci,memdev=layer{index}")));
    }

    let disk = &manifest.disk;
    // With `aio=native`, a read could end after the VMM was frozen and its memory swapped out.
    let caching = if manifest.root.is_pmem() { ",cache.direct=on" } else { "" };
    let own = |name| format!("file.driver=file,file.filename={}{caching}", in_slot(name));
    if let Some(machine) = machine {
        // Every backing file is named here, so QEMU never follows a path from a qcow2 header.
        let mut backing = String::new();
        for height in 0..=machine.disk_layers() {
            let (path, format) = DISK_PATHS.below(height, template);
            let file = format!("file.driver=file,file.filename={path},file.locking=off");
            options.push((
                "-blockdev",
                format!("{format},node-name=below{height},read-only=on,{file}{backing}"),
            ));
            backing = format!(",backing=below{height}");
        }
        options.push(("-blockdev", format!("qcow2,node-name=disk,{}{backing}", own(OVERLAY))));
    } else {
        options.push(("-blockdev", format!("{},node-name=disk,{}", disk.format, own(&disk.file))));
    }

    let incoming = [("-incoming", "defer".to_owned()), ("-S", String::new())];
    match machine.map(|machine| &machine.state) {
        None | Some(State::Off) => options.extend([
            ("-kernel", in_template(files::KERNEL)),
            ("-initrd", in_template(files::INITRAMFS)),
            ("-append", spec::kernel_command_line(manifest, kvm)),
        ]),
        Some(State::Template) => {
            options.extend(incoming);
            // A boot by -kernel adds this ROM, and the stream expects it.
            options.push(("-option-rom", "pvh.bin,bootindex=0".into()));
        }
        Some(State::Saved(_)) => {
            options.extend(incoming);
            // A stream of devices alone lacks these two parts.
            options.push(("-global", "migration.send-configuration=off".into()));
            options.push(("-machine", "suppress-vmdesc=on".into()));
        }
    }
    // A write that finds the host's disk full stops the VM, and is repeated when that resumes.
    options.push((
        "-device",
        "virtio-blk-pci,drive=disk,num-queues=1,werror=enospc,rerror=report".into(),
    ));
    options.extend(block_layers);
    Ok(options)
}
