//! The names in a template's folder, apart from those that its manifest gives.

pub const MANIFEST: &str = "template.json";
pub const SIZES: &str = "sizes.json";
pub const KERNEL: &str = "vmlinux";
pub const INITRAMFS: &str = "initramfs";
pub const MODULES: &str = "modules.erofs";
/// It is all holes. A VMM maps it as a device, and is then made to map the layers over it.
pub const LAYER_DEVICE: &str = "layers.raw";
/// Only a container's template has `AGENT` and `PAGES`. It has no kernel, and its memory file
/// is all holes.
pub const AGENT: &str = "agent";
pub const PAGES: &str = "pages";
pub const MEMORY: &str = "memory";
/// A folder, in the hypervisor's own format.
pub const STATE: &str = "state";
pub const WORKING_SET: &str = "working-set.json";

pub fn mode(name: &std::path::Path) -> u32 {
    if name == AGENT { 0o555 } else { 0o444 }
}
