//! The erofs layers that the daemon keeps mounted. Each has one loop device, so all containers
//! share its page cache.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use sandboxd_jail::Mount;

use crate::loop_device::LoopDevice;
use crate::supervisor_root;

const UNUSED_TIME: Duration = Duration::from_secs(600);

/// Layers are keyed by device and inode, because templates have hard links to their parents'
/// layers.
#[derive(Debug, Default)]
pub struct Layers(Mutex<HashMap<(u64, u64), Layer>>);

#[derive(Debug)]
struct Layer {
    file: File,
    device: LoopDevice,
    /// Keeps the page cache alive from one container to the next.
    _mounted: OwnedFd,
    last_used: Instant,
}

impl Layers {
    /// Whether [`Self::mount`] would be quick: the layer has its loop device, and no other layer is
    /// being set up under the lock.
    pub fn is_ready(&self, path: &Path) -> bool {
        let (Ok(file), Some(layers)) = (fs::metadata(path), self.0.try_lock()) else {
            return false;
        };
        layers.contains_key(&(file.dev(), file.ino()))
    }

    /// Returns a new mount of the layer at `path`. `height` is the layer's index in its template,
    /// lowest first.
    ///
    /// The first call for a layer sets up its loop device, and blocks on disk I/O.
    pub fn mount(&self, path: &Path, height: usize) -> Result<Mount> {
        let mount = |device: &LoopDevice| device.mount("erofs", &["ro"]);
        let create = || {
            let (found, mut layers) = (fs::metadata(path)?, self.0.lock());
            let layer = match layers.entry((found.dev(), found.ino())) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(vacant) => {
                    let file = File::open(path)?;
                    let device = LoopDevice::of(&file)?;
                    vacant.insert(Layer {
                        _mounted: mount(&device)?,
                        file,
                        device,
                        last_used: Instant::now(),
                    })
                }
            };
            layer.last_used = Instant::now();
            mount(&layer.device)
        };
        let tree = create().with_context(|| format!("mounting {}", path.display()))?;
        Ok(Mount::of(tree, supervisor_root::layer(height)))
    }

    /// Unmounts the layers whose files have been deleted, and unused ones that only a cache may
    /// still have. Blocks while the kernel does so.
    pub fn release_removed(&self) {
        let is_removed = |layer: &Layer| {
            let most_links = u64::from(layer.last_used.elapsed() > UNUSED_TIME);
            layer.file.metadata().is_ok_and(|it| it.nlink() <= most_links)
        };
        let removed: Vec<_> = self.0.lock().extract_if(|_, layer| is_removed(layer)).collect();
        // Unmounting is slow, so do it after the lock is released.
        drop(removed);
    }
}
