//! The shared device as this host's kernel sees it. Each extent in use is a partition, which bounds
//! its writer, and which the kernel refuses to delete while anything still maps it. All of this
//! blocks the thread.

use std::fs::{self, File, Permissions};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{major, minor};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use sandboxd_store::Extent;
use sandboxd_sys::partition;

use crate::file_store::{FileStore, TABLES};

const SECTOR_BYTES: u64 = 512;
/// The kernel's limit for one disk.
const MAX_PARTITIONS: u32 = 255;

#[derive(Debug)]
pub struct Disk {
    pub file: File,
    pub bytes: u64,
    /// Its folder in sysfs.
    sysfs: PathBuf,
    /// Each extent is mounted here under its file's id, and has that file and its tables.
    mounts: PathBuf,
}

struct Partition {
    number: u32,
    start: u64,
    end: u64,
    path: PathBuf,
}

impl Disk {
    pub fn open(path: &Path, mounts: PathBuf) -> Result<Self> {
        let mut file = File::open(path)?;
        let found = file.metadata()?;
        let sysfs = PathBuf::from(format!(
            "/sys/dev/block/{}:{}",
            major(found.rdev()),
            minor(found.rdev())
        ));
        ensure!(
            found.file_type().is_block_device()
                && fs::read(sysfs.join("queue/dax")).is_ok_and(|it| it == b"1\n"),
            "it must be a whole block device that has DAX, such as /dev/pmem0 in fsdax mode"
        );
        file.try_lock().ok().context("another daemon on this host is using it")?;
        fs::create_dir_all(&mounts)?;
        Ok(Self { bytes: file.seek(SeekFrom::End(0))?, file, sysfs, mounts })
    }

    /// It exists while that file's extent is mounted.
    pub fn path_of(&self, file: &str) -> PathBuf {
        self.mounts.join(file).join(file)
    }

    pub fn write(&self, extent: &Extent, file_store: &FileStore) -> Result<()> {
        let (tree, partition) = (self.mounts.with_extension("new"), self.new_partition(extent)?);
        let _ = fs::remove_dir_all(&tree);
        fs::create_dir(&tree)?;
        fs::set_permissions(&tree, Permissions::from_mode(0o755))?;
        let write = || {
            for name in ["", TABLES].map(|suffix| format!("{}{suffix}", extent.file)) {
                fs::hard_link(file_store.0.join(&name), tree.join(name))?;
            }
            // While it is open here, all that the other process writes stays for this sync.
            let device = File::open(&partition)?;
            pmem_base::write_erofs(&tree, &partition, 0, 0)?;
            anyhow::Ok(device.sync_all()?)
        };
        write().and(fs::remove_dir_all(&tree).map_err(Into::into))
    }

    pub fn mount(&self, extent: &Extent) -> Result<()> {
        if self.path_of(&extent.file).exists() {
            return Ok(());
        }
        let (partition, folder) = (self.new_partition(extent)?, self.mounts.join(&extent.file));
        fs::create_dir_all(&folder)?;
        let flags =
            MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        mount(&partition, &folder, "erofs", flags, c"dax=always").context("mounting erofs")?;
        if !self.path_of(&extent.file).exists() {
            self.unmount(&extent.file);
            anyhow::bail!("the extent at {} has another file than the database says", extent.start);
        }
        Ok(())
    }

    /// Unmounts all files but these. VMs that map one go on doing so.
    pub fn unmount_all_but(&self, kept: &[&str]) -> io::Result<()> {
        for entry in fs::read_dir(&self.mounts)? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            if !kept.contains(&&*name) {
                self.unmount(&name);
            }
        }
        Ok(())
    }

    fn unmount(&self, file: &str) {
        let _ = unmount(self.mounts.join(file), UnmountFlags::DETACH);
        let _ = fs::remove_dir(self.mounts.join(file));
    }

    /// Succeeds only if nothing on this host can reach the extent any more.
    pub fn close(&self, extent: &Extent) -> io::Result<()> {
        let overlaps =
            |it: &Partition| it.start < extent.start + extent.bytes && extent.start < it.end;
        let mut partitions = self.partitions()?.into_iter().filter(overlaps);
        partitions.try_for_each(|it| partition::delete(&self.file, it.number))
    }

    /// A new one has nothing in the page cache of what lay there before.
    fn new_partition(&self, extent: &Extent) -> Result<PathBuf> {
        self.close(extent).context("closing what lay there before")?;
        let taken = Vec::from_iter(self.partitions()?.iter().map(|it| it.number));
        let number = (1..=MAX_PARTITIONS).find(|number| !taken.contains(number));
        let number =
            number.with_context(|| format!("a host maps at most {MAX_PARTITIONS} files"))?;
        partition::add(&self.file, number, extent.start, extent.bytes)
            .context("adding a partition")?;
        let added = self.partitions()?.into_iter().find(|it| it.number == number);
        Ok(added.context("the new partition is missing")?.path)
    }

    fn partitions(&self) -> io::Result<Vec<Partition>> {
        let describe = |entry: fs::DirEntry| {
            let read = |name| fs::read_to_string(entry.path().join(name)).ok()?.trim().parse().ok();
            let (number, start, sectors): (u64, u64, u64) =
                (read("partition")?, read("start")?, read("size")?);
            let (start, end) = (start * SECTOR_BYTES, (start + sectors) * SECTOR_BYTES);
            let path = Path::new("/dev").join(entry.file_name());
            Some(Partition { number: number.try_into().ok()?, start, end, path })
        };
        Ok(fs::read_dir(&self.sysfs)?.flatten().filter_map(describe).collect())
    }
}
