//! The further mounts of a container that runs Buildah.

use std::ffi::CString;
use std::fs;

use anyhow::{Context, Result};
use guest_protocol::{BUILDAH_FOLDER, layer_folder};
use rustix::mount::{self, MountFlags};

use crate::root::MAPPED_DISK;
use crate::{disk, supervisor_root};

/// Returns pairs of the container's path and the supervisor's. `images` has each image's number of
/// layers. The container can't read overlayfs's own attributes, so it gets an image's layers
/// merged, in the folder of the lowest.
pub fn prepare_mounts(images: &[usize]) -> Result<Vec<(String, String)>> {
    fs::create_dir_all(format!("{}/direct", disk::MOUNTED))?;
    let (mut mounts, mut first) =
        (vec![(BUILDAH_FOLDER.into(), format!("{MAPPED_DISK}/direct"))], 1);
    for count in images {
        mounts.push((layer_folder(first), merge(first, *count).context("mounting an image")?));
        first += count;
    }
    Ok(mounts)
}

fn merge(first: usize, count: usize) -> Result<String> {
    if count == 1 {
        return Ok(supervisor_root::layer(first));
    }
    let lower: Vec<_> = (first..first + count).rev().map(supervisor_root::layer).collect();
    let options = CString::new(format!("lowerdir={},redirect_dir=on,xino=on", lower.join(":")))?;
    let (target, flags) = (format!("/image{first}"), MountFlags::RDONLY | MountFlags::NODEV);
    fs::create_dir(&target)?;
    mount::mount("overlay", &target, "overlay", flags, options.as_c_str())?;
    Ok(target)
}
