//! Debian's cloud kernel, as an ELF file for PVH boot, with its modules.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use guest_protocol::MODPROBE;
use pmem_base::tool;

use crate::{Cache, Debian, digest};

const PACKAGE: &str = "linux-image-cloud-amd64";
/// Its `modprobe` needs no library, and so runs in any image.
const BUSYBOX: &str = "busybox-static";
const MODULE_IMAGE: &str = "modules.erofs";
/// The modules that a boot needs. erofs looks up crc32c by name, so it must come first. Modules
/// that are built in are skipped.
const MODULES: &[&str] = &[
    "crc32c_generic",
    "virtio_pci",
    "virtio_blk",
    "virtio_net",
    "virtio_balloon",
    "nd_pmem",
    "virtio_pmem",
    "erofs",
    "ext4",
    "overlay",
];

#[derive(Clone, Debug)]
pub struct Kernel(PathBuf);

impl Kernel {
    pub fn cache_key() -> String {
        let inputs = [Debian::SUITE, PACKAGE, BUSYBOX, &MODULES.join(" ")];
        format!("kernel-{}", digest(&inputs.map(str::as_bytes)))
    }

    pub fn get(cache: &Cache, debian: &Debian) -> Result<Self> {
        let build = |entry: &Path, scratch: &Path| {
            debian.unpack("fetching the guest kernel", &[PACKAGE, BUSYBOX], scratch)?;
            let release = fs::read_dir(scratch.join("usr/lib/modules"))?
                .next()
                .context("the kernel package has no modules")??
                .file_name();
            let release = release.to_string_lossy();
            let packed = fs::read(scratch.join(format!("boot/vmlinuz-{release}")))?;
            let payload = payload(&packed).context("the kernel package holds no bzImage")?;
            zstd::stream::copy_decode(payload, File::create(entry.join("vmlinux"))?)
                .context("unpacking the kernel")?;
            copy_modules(&scratch.join("usr"), &release, &entry.join("modules"))?;

            let all = scratch.join("usr/lib/modules").join(&*release);
            let modprobe = all.join(MODPROBE);
            fs::create_dir(modprobe.parent().expect("it was joined"))?;
            fs::copy(scratch.join("usr/bin/busybox"), modprobe)?;
            // No layer has this height.
            pmem_base::build_base(&all, &entry.join(MODULE_IMAGE), Debian::EPOCH, 0xffff)
        };
        cache.entry(&Self::cache_key(), build).map(Self)
    }

    pub fn image(&self) -> PathBuf {
        self.0.join("vmlinux")
    }

    /// An erofs image of all its modules, as `/lib/modules/<release>` has them.
    pub fn module_image(&self) -> PathBuf {
        self.0.join(MODULE_IMAGE)
    }

    /// The modules that a boot needs. Their names sort in the order in which they are loaded.
    pub(crate) fn modules(&self) -> PathBuf {
        self.0.join("modules")
    }
}

/// The compressed ELF file in a bzImage. The offsets are from the kernel's x86 boot protocol.
fn payload(image: &[u8]) -> Option<&[u8]> {
    let field = |at: usize| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    let setup_sectors = usize::from(*image.get(0x1f1)?);
    let start = (setup_sectors + 1) * 512 + field(0x248)?;
    // The last four bytes are the unpacked size.
    image.get(start..start + field(0x24c)?.checked_sub(4)?)
}

fn copy_modules(root: &Path, release: &str, to: &Path) -> Result<()> {
    let mut depmod = tool::command("depmod")?;
    depmod.arg("--basedir").arg(root).arg(release);
    tool::run("indexing the kernel's modules", depmod)?;

    let mut modprobe = tool::command("modprobe")?;
    modprobe.args(["--config=/dev/null", "--show-depends", "--all", "--set-version", release]);
    modprobe.arg("--dirname").arg(root).args(MODULES);
    let plan = tool::run("ordering the kernel's modules", modprobe)?;

    fs::create_dir(to)?;
    let mut copied = Vec::new();
    for module in plan.iter().filter_map(|line| line.strip_prefix("insmod ")).map(Path::new) {
        if !copied.contains(&module) {
            let name = module.file_name().unwrap_or_default().display();
            fs::copy(module, to.join(format!("{:02}-{name}", copied.len())))?;
            copied.push(module);
        }
    }
    ensure!(!copied.is_empty(), "modprobe named no module:\n{}", plan.join("\n"));
    Ok(())
}
