//! What is the same on every hypervisor: a VM's files, its limits and its kernel's command line.

use anyhow::Result;
use guest_protocol::{
    BLOCK_ROOT_PARAMETER, BUILD_PARAMETER, BUILDAH_PARAMETER, GUEST_MAC, LAYER_COUNT_PARAMETER,
    PARTITIONS_PARAMETER, SYSTEMD_PARAMETER,
};
use sandboxd_jail::{Launch, Limits, Mount, ReadySlot, create_open_dir, inside};
use sandboxd_snapshot::{Manifest, Memory, Template, files};

/// The file name of a clone's writable disk.
pub(crate) const OVERLAY: &str = "disk.qcow2";
/// The memory allowed for the VMM's own heap, QEMU's translated code, page tables and the host
/// kernel's share.
const MEMORY_OVERHEAD_BYTES: u64 = 256 << 20;
/// The CPU allowed for the threads that serve the devices.
const EXTRA_MILLICORES: u32 = 500;
const EXTRA_THREADS: u32 = 64;
/// How far an overlay may grow past [`longest_overlay`] before it is replaced.
const OVERLAY_SLACK_BYTES: u64 = 4 << 30;

/// The file length at which a VM gets a new overlay. An overlay that leaks no clusters never gets
/// this long.
///
/// Cloud Hypervisor 53.0 leaks a cluster at each flush that follows an allocation. It can address
/// only 2 to 4 GiB more than the disk's size, and when it runs out, it may hand a live table to
/// another writer.
pub(crate) fn longest_overlay(disk_bytes: u64) -> u64 {
    disk_bytes + disk_bytes / 4096 + (256 << 20)
}

/// What a booting VM writes in its slot. These become the template's files of the same names.
#[derive(Debug)]
pub struct BootFiles(pub Vec<String>);

impl BootFiles {
    pub(crate) const STATE: &str = files::STATE;
}

/// Creates an empty disk, an empty memory file and a folder for the state in a slot. Blocks while
/// the disk is formatted.
pub(crate) fn prepare_boot(slot: &ReadySlot, manifest: &Manifest) -> Result<BootFiles> {
    let mut names = vec![manifest.disk.file.clone(), BootFiles::STATE.into()];
    let disk = slot.folder().join(&manifest.disk.file);
    pmem_base::create_disk(&disk, manifest.shape.disk_bytes(), pmem_base::Growth::Possible)?;
    create_open_dir(&slot.folder().join(BootFiles::STATE))?;
    names.iter().try_for_each(|name| slot.chown_to_vmm(name))?;
    if manifest.memory == Memory::Mmap {
        slot.create_file(files::MEMORY)?.set_len(manifest.shape.memory_bytes())?;
        names.push(files::MEMORY.into());
    }
    Ok(BootFiles(names))
}

/// Describes a VMM's launch. `mounts` are attached after the template's folder, so they can cover
/// its files.
pub(crate) fn launch<'a>(
    program: &'a str,
    arguments: Vec<String>,
    template: &Template,
    mut mounts: Vec<Mount>,
) -> Result<Launch<'a>> {
    mounts.insert(0, Mount::shared(&template.folder, inside::TEMPLATE.into())?);
    let shape = template.manifest.shape;
    let longest_disk = longest_overlay(shape.disk_bytes()) + OVERLAY_SLACK_BYTES;
    Ok(Launch {
        program,
        arguments,
        mounts,
        limits: Limits {
            memory_bytes: shape.memory_bytes() + shape.memory_bytes() / 64 + MEMORY_OVERHEAD_BYTES,
            millicores: shape.cpus * 1000 + EXTRA_MILLICORES,
            threads: shape.cpus + EXTRA_THREADS,
        },
        // A full snapshot is a little larger than its memory.
        max_file_bytes: longest_disk.max(shape.memory_bytes() + (64 << 20)),
        // A guest with file-mapped memory gains nothing from huge pages, and they round small
        // buffers of the VMM up to 2 MiB.
        huge_pages: template.manifest.memory != Memory::Mmap,
        ignores_large_holes: false,
    })
}

pub(crate) fn kernel_command_line(manifest: &Manifest, kvm: bool) -> String {
    let mut line = format!(
        // A panic or a reboot ends the VM. With huge pages on by default, one byte written would
        // make 2 MiB private. The timer and clock checks fail by chance on a busy host. No device
        // needs the 64 MiB of bounce buffers. Security modules that have no policy, and pressure
        // accounting, only lengthen each system call.
        "console=ttyS0 loglevel=3 panic=-1 reboot=t transparent_hugepage=madvise nowatchdog \
         no_timer_check tsc=reliable rcupdate.rcu_cpu_stall_suppress=1 audit=0 cryptomgr.notests \
         swiotlb=noforce i8042.noaux i8042.nokbd lsm=landlock,yama psi=0 \
         {LAYER_COUNT_PARAMETER}={}",
        manifest.root_devices().len()
    );
    for (parameter, applies) in [
        (BLOCK_ROOT_PARAMETER, !manifest.root.is_pmem()),
        (PARTITIONS_PARAMETER, manifest.layer_device_mib.is_some()),
        (BUILD_PARAMETER, manifest.is_for_build),
        (BUILDAH_PARAMETER, manifest.buildah_images.is_some()),
        (SYSTEMD_PARAMETER, manifest.recipe.systemd),
    ] {
        if applies {
            line += &format!(" {parameter}=1");
        }
    }
    if !kvm {
        // An emulated CPU doesn't speculate, and the mitigations slow it down a lot.
        line += " mitigations=off";
    }
    line
}

pub(crate) fn guest_mac() -> String {
    GUEST_MAC.map(|byte| format!("{byte:02x}")).join(":")
}

pub(crate) fn in_template(name: &str) -> String {
    format!("{}/{name}", inside::TEMPLATE)
}

pub(crate) fn in_slot(name: &str) -> String {
    format!("{}/{name}", inside::VM)
}

/// Pairs of a flag and its value, as a list of arguments.
pub(crate) fn arguments(options: Vec<(&str, String)>) -> Vec<String> {
    let words = options.into_iter().flat_map(|(flag, value)| [flag.to_owned(), value]);
    words.filter(|word| !word.is_empty()).collect()
}
