//! Loads the kernel modules that a boot needs, and lets the kernel load the others on demand.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use guest_protocol::{MODPROBE, MODULE_DIR};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::io::Errno;

const MODULE_INIT_COMPRESSED_FILE: i32 = 4;
/// Every user may open these devices, as under udev.
const PUBLIC_DEVICES: [&str; 2] = ["/dev/fuse", "/dev/net/tun"];

pub fn load_from_initramfs() -> Result<()> {
    let mut modules =
        fs::read_dir(MODULE_DIR)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    modules.sort();
    for path in modules {
        let file = File::open(&path)?;
        match rustix::system::finit_module(&file, c"", MODULE_INIT_COMPRESSED_FILE) {
            // A module for a CPU feature that this machine lacks; a generic one stands in.
            Ok(()) | Err(Errno::NODEV) => fs::remove_file(path)?,
            Err(error) => return Err(error).context(format!("loading {}", path.display())),
        }
    }
    Ok(())
}

/// Where `modprobe` looks for this kernel's modules.
pub fn folder() -> String {
    format!("/lib/modules/{}", rustix::system::uname().release().to_string_lossy())
}

/// The modules must be mounted at [`folder`]. They bring a `modprobe` of their own, since an image
/// may have none.
pub fn load_on_demand() -> Result<()> {
    let folder = folder();
    fs::write("/proc/sys/kernel/modprobe", format!("{folder}/{MODPROBE}"))?;
    // Opening one of these devices loads its module.
    for line in fs::read_to_string(format!("{folder}/modules.devname"))?.lines() {
        let Some((name, device)) = parse_device(line) else { continue };
        let path = Path::new("/dev").join(name);
        fs::create_dir_all(path.parent().context("a device has no name")?)?;
        match mknodat(CWD, &path, FileType::CharacterDevice, Mode::RUSR | Mode::WUSR, device) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(error) => return Err(error).context(format!("creating {}", path.display())),
        }
    }
    for path in PUBLIC_DEVICES {
        fs::set_permissions(path, PermissionsExt::from_mode(0o666)).context(path)?;
    }
    Ok(())
}

/// Reads a line such as `tun net/tun c10:200`.
fn parse_device(line: &str) -> Option<(&str, u64)> {
    let [_module, name, numbers] = line.split(' ').collect::<Vec<_>>()[..] else { return None };
    let (major, minor) = numbers.strip_prefix('c')?.split_once(':')?;
    Some((name, makedev(major.parse().ok()?, minor.parse().ok()?)))
}
