//! The side whose files are read.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use memmap2::{MmapOptions, MmapRaw};

use crate::device::Device;
use crate::queue_pair::{Endpoint, QueuePair};
use crate::verbs::{ACCESS_REMOTE_READ, Handle, Mr};

/// A protection domain. A region's key works only on the connections of the same domain.
#[derive(Debug)]
pub struct Domain {
    pub(crate) handle: Handle<c_void>,
    pub(crate) device: Arc<Device>,
}

/// Memory that is pinned for the device. Dropping this revokes its key.
pub struct Region {
    pub(crate) handle: Handle<Mr>,
    pub(crate) memory: MmapRaw,
    _domain: Arc<Domain>,
}

/// The end of a connection that answers reads. It does so until it is dropped.
pub struct Responder {
    pair: QueuePair,
    _domain: Arc<Domain>,
}

impl Domain {
    pub fn new(device: &Arc<Device>) -> Result<Arc<Self>> {
        // SAFETY: the context is open, and this keeps it so.
        let made = unsafe { (device.verbs.ibv_alloc_pd)(device.context.raw()) };
        let handle = Handle::new(made, device.verbs.ibv_dealloc_pd, "making a protection domain")?;
        Ok(Arc::new(Self { handle, device: device.clone() }))
    }

    /// Lets readers read these bytes of a file, by their offsets in it. This reads them into the page
    /// cache, and so blocks the thread.
    pub fn share(self: &Arc<Self>, file: &File, bytes: Range<u64>) -> Result<Region> {
        let mut mapping = MmapOptions::new();
        mapping.offset(bytes.start).len((bytes.end - bytes.start).try_into()?);
        self.register(mapping.map_raw_read_only(file)?, bytes.start, ACCESS_REMOTE_READ)
    }

    /// Requests name the memory's first byte as `address`.
    pub(crate) fn register(
        self: &Arc<Self>,
        memory: MmapRaw,
        address: u64,
        access: c_int,
    ) -> Result<Region> {
        let (verbs, domain) = (self.device.verbs, self.handle.raw());
        // SAFETY: the region keeps both the memory and the domain.
        let made = unsafe {
            (verbs.ibv_reg_mr_iova)(domain, memory.as_ptr(), memory.len(), address, access)
        };
        let handle = Handle::new(made, verbs.ibv_dereg_mr, "registering memory")?;
        Ok(Region { handle, memory, _domain: self.clone() })
    }

    pub fn accept(self: &Arc<Self>, reader: &Endpoint) -> Result<Responder> {
        let pair = QueuePair::new(&self.device, &self.handle)?;
        pair.connect(reader, ACCESS_REMOTE_READ)?;
        Ok(Responder { pair, _domain: self.clone() })
    }
}

impl Region {
    pub fn key(&self) -> u32 {
        self.handle.get().rkey
    }
}

impl Responder {
    pub fn endpoint(&self) -> Endpoint {
        self.pair.endpoint
    }
}

impl std::fmt::Debug for Region {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("Region")
    }
}

impl std::fmt::Debug for Responder {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("Responder")
    }
}
