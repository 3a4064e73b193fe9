//! One tier of the pool: a folder on some kind of storage that guests map files from.

use std::fs::{self, File, Permissions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{AtFlags, FallocateFlags, StatxAttributes, StatxFlags};
use serde::{Deserialize, Serialize};

use crate::page::PAGE;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", rename_all = "lowercase")]
pub enum TierKind {
    /// A file system with DAX, on persistent or CXL memory.
    Dax,
    /// A tmpfs whose pages we put on one NUMA node.
    Numa,
    Tmpfs,
    Disk,
}

impl TryFrom<String> for TierKind {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        match name.to_ascii_lowercase().as_str() {
            "dax" | "fsdax" => Ok(Self::Dax),
            "numa" => Ok(Self::Numa),
            "tmpfs" => Ok(Self::Tmpfs),
            "disk" => Ok(Self::Disk),
            _ => Err(format!("there is no kind of tier '{name}'; use dax, numa, tmpfs or disk")),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TierSettings {
    pub kind: TierKind,
    pub path: PathBuf,
    pub size_mib: u32,
    pub node: Option<u8>,
}

#[derive(Debug)]
pub struct Tier {
    pub kind: TierKind,
    /// A folder that only this daemon uses.
    pub folder: PathBuf,
    /// The limit in bytes, or `None` for the tier in the data folder.
    pub capacity: Option<u64>,
    node: Option<u8>,
}

impl Tier {
    /// Lists the configured tiers, fastest first, followed by the tier at `home` in the data
    /// folder.
    pub fn list(settings: &[TierSettings], home: &Path) -> Vec<Self> {
        // Daemons may share a mount.
        let ours =
            format!("sandboxd-{:.12}", blake3::hash(home.as_os_str().as_encoded_bytes()).to_hex());
        let tiers = settings.iter().map(|tier| Self {
            kind: tier.kind,
            folder: tier.path.join(&ours),
            capacity: Some(u64::from(tier.size_mib) << 20),
            node: tier.node,
        });
        tiers
            .chain([Self { kind: TierKind::Disk, folder: home.into(), capacity: None, node: None }])
            .collect()
    }

    /// Creates the tier's folder, and checks that the storage is of the configured kind.
    pub(super) fn prepare(&self) -> Result<()> {
        let path = self.folder.parent().unwrap_or(&self.folder);
        let prepare = || -> Result<()> {
            if path.metadata()?.file_type().is_char_device() {
                let name = path.file_name().unwrap_or_default().display();
                bail!(
                    "device-DAX can't be mapped copy-on-write; online it as a NUMA node with \
                     `daxctl reconfigure-device --mode=system-ram {name}`, and make that a tier \
                     of kind \"numa\""
                );
            }
            fs::create_dir_all(&self.folder)?;
            // On a world-writable mount, another user could have created the folder first.
            let found = self.folder.symlink_metadata()?;
            ensure!(
                found.is_dir() && found.uid() == rustix::process::geteuid().as_raw(),
                "{} is a link, or another user's",
                self.folder.display()
            );
            fs::set_permissions(&self.folder, Permissions::from_mode(0o700))?;
            ensure!(
                self.node.is_some() == (self.kind == TierKind::Numa),
                "a numa tier needs a node, and no other kind takes one"
            );
            if self.is_volatile() {
                ensure!(
                    rustix::fs::statfs(&self.folder)?.f_type == libc::TMPFS_MAGIC,
                    "it is not on a tmpfs"
                );
            }
            if self.kind == TierKind::Dax {
                let probe = rustix::fs::statx(
                    tempfile::tempfile_in(&self.folder)?,
                    "",
                    AtFlags::EMPTY_PATH,
                    StatxFlags::empty(),
                )?;
                ensure!(
                    probe.stx_attributes.contains(StatxAttributes::DAX),
                    "its files don't get DAX; mount an fsdax namespace there with -o dax=always"
                );
            }
            self.node.map_or(Ok(()), |node| self.check_node(node))
        };
        prepare().with_context(|| format!("opening the pool's tier {}", path.display()))
    }

    fn check_node(&self, node: u8) -> Result<()> {
        let info = fs::read_to_string(format!("/sys/devices/system/node/node{node}/meminfo"));
        let info = info.with_context(|| format!("this host has no NUMA node {node}"))?;
        let total = info.split_whitespace().skip_while(|word| *word != "MemTotal:").nth(1);
        let kib: u64 = total.context("its node states no size")?.parse()?;
        ensure!(self.capacity <= Some(kib << 10), "node {node} has only {} MiB", kib >> 10);
        Ok(())
    }

    /// Whether the tier is in RAM. Files there are fully allocated, because a guest that touched a
    /// hole would fill it on the wrong NUMA node, whether or not the tier has room.
    pub(super) fn is_volatile(&self) -> bool {
        matches!(self.kind, TierKind::Numa | TierKind::Tmpfs)
    }

    pub(super) fn allocate(&self, file: &File, pages: &[Range<u64>]) -> io::Result<()> {
        if !self.is_volatile() {
            return Ok(());
        }
        let allocate = || {
            self.node.map_or(Ok(()), sandboxd_sys::thread::bind_memory_to_node)?;
            for pages in pages {
                rustix::fs::fallocate(
                    file,
                    FallocateFlags::KEEP_SIZE,
                    pages.start * PAGE,
                    (pages.end - pages.start) * PAGE,
                )?;
            }
            Ok(())
        };
        // The memory policy is set on a short-lived thread. Set on the mount, it would apply to
        // guests' private pages too.
        std::thread::scope(|scope| scope.spawn(allocate).join())
            .map_err(|_| io::ErrorKind::Other)?
    }
}
