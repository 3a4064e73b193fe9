//! Packs a directory tree into a base image: a read-only erofs that guests map.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};

use crate::tool;

/// A pmem device's size must be a multiple of this.
pub const PMEM_ALIGNMENT: u64 = 2 << 20;

/// Writes `tree` to `image` as an erofs on which every regular file gets DAX.
///
/// Times later than `newest`, in Unix seconds, become `newest`. The image then depends only on the
/// tree: equal trees give equal bytes. `height` is the image's index among a template's layers. It
/// goes into the UUID, by which overlayfs tells layers apart.
pub fn build_base(tree: &Path, image: &Path, newest: u64, height: usize) -> Result<()> {
    write_erofs(tree, image, newest, height)?;
    let pad = || {
        let file = File::options().write(true).open(image)?;
        file.set_len(file.metadata()?.len().next_multiple_of(PMEM_ALIGNMENT))
    };
    pad().with_context(|| format!("padding {}", image.display()))
}

/// Like [`build_base`], but with no padding, so `image` may be a block device.
pub fn write_erofs(tree: &Path, image: &Path, newest: u64, height: usize) -> Result<()> {
    let mut mkfs = tool::command("mkfs.erofs")?;
    mkfs.env("SOURCE_DATE_EPOCH", newest.to_string())
        // By default a file's last block is packed beside its inode, and such a file silently
        // goes through each guest's page cache. Compression would do the same.
        .args(["-E", "noinline_data"])
        .args(["-U", &format!("73616e64-626f-4864-a261-7365{height:08x}")])
        .arg("--quiet")
        .args([std::path::absolute(image)?, std::path::absolute(tree)?]);
    tool::run("packing the base", mkfs).map(drop)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::time::{Duration, SystemTime};

    use super::*;

    fn image_of(names: &[&str], written: SystemTime) -> Vec<u8> {
        let scratch = tempfile::tempdir().unwrap();
        let (tree, image) = (scratch.path().join("tree"), scratch.path().join("image"));
        fs::create_dir_all(tree.join("folder")).unwrap();
        for name in names {
            fs::write(tree.join(name), format!("content of {name}")).unwrap();
            File::open(tree.join(name)).unwrap().set_modified(written).unwrap();
        }
        build_base(&tree, &image, 1_700_000_000, 0).unwrap();
        fs::read(image).unwrap()
    }

    #[test]
    fn the_image_depends_on_neither_the_time_nor_the_order_of_writing() {
        let now = SystemTime::now();
        let first = image_of(&["a", "b", "folder/c"], now);
        let second = image_of(&["folder/c", "b", "a"], now + Duration::from_secs(3600));
        assert!(first == second);
        assert_eq!(first.len() as u64 % PMEM_ALIGNMENT, 0);
    }

    #[test]
    fn even_a_tiny_file_starts_a_page_of_its_own() {
        let image = image_of(&["a"], SystemTime::now());
        assert!(image.chunks(4096).any(|page| page.starts_with(b"content of a")));
    }
}
