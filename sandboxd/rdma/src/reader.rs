//! The side that reads.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use memmap2::MmapMut;

use crate::device::Device;
use crate::domain::{Domain, Region};
use crate::queue_pair::{Endpoint, MAX_REQUESTS, QueuePair};
use crate::verbs::{ACCESS_LOCAL_WRITE, SendWr, Sge};

const RDMA_READ: u32 = 4;
const SIGNALED: u32 = 2;
/// The device gives up sooner by itself.
const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug)]
pub struct Read {
    /// A [`Region`]'s key, and a place in that region's file.
    pub key: u32,
    pub offset: u64,
    pub bytes: u32,
}

/// The other side can neither read nor write anything of this one's.
pub struct Reader {
    /// None after a failure. It is dropped before the buffer.
    pair: Option<QueuePair>,
    buffer: Region,
}

impl Reader {
    /// One call can read at most `buffer_bytes`.
    pub fn new(device: &Arc<Device>, buffer_bytes: usize) -> Result<Self> {
        let (domain, memory) = (Domain::new(device)?, MmapMut::map_anon(buffer_bytes)?);
        let buffer = domain.register(memory.into(), 0, ACCESS_LOCAL_WRITE)?;
        Ok(Self { pair: Some(QueuePair::new(device, &domain.handle)?), buffer })
    }

    fn pair(&self) -> Result<&QueuePair> {
        self.pair.as_ref().context("the connection has failed")
    }

    pub fn endpoint(&self) -> Result<Endpoint> {
        Ok(self.pair()?.endpoint)
    }

    pub fn connect(&self, responder: &Endpoint) -> Result<()> {
        self.pair()?.connect(responder, 0)
    }

    /// Returns the bytes of all reads, one after the other. This blocks the thread. After a failure of
    /// the link, all later calls fail too.
    pub fn read(&mut self, reads: &[Read]) -> Result<&[u8]> {
        let (lkey, mut total) = (self.buffer.handle.get().lkey, 0);
        let target = |read: &Read| {
            total += u64::from(read.bytes);
            Sge { addr: total - u64::from(read.bytes), length: read.bytes, lkey }
        };
        let targets: Vec<_> = reads.iter().map(target).collect();
        let total = usize::try_from(total)?;
        ensure!(
            reads.len() <= MAX_REQUESTS.into() && total <= self.buffer.memory.len(),
            "that is too much for one call"
        );
        let mut requests: Vec<SendWr> = Vec::with_capacity(reads.len());
        // The list is built from its end, in a vector that never moves.
        for (read, target) in reads.iter().zip(&targets).rev() {
            let later = requests.len().checked_sub(1);
            requests.push(SendWr {
                next: later.map_or(std::ptr::null(), |it| requests.as_ptr().wrapping_add(it)),
                sg_list: target,
                num_sge: 1,
                opcode: RDMA_READ,
                send_flags: if later.is_none() { SIGNALED } else { 0 },
                remote_addr: read.offset,
                rkey: read.key,
                ..SendWr::default()
            });
        }
        if let Some(first) = requests.last() {
            // SAFETY: the targets lie in the buffer, and a failure drops the pair.
            unsafe { self.pair()?.run(first, TIMEOUT) }.inspect_err(|_| self.pair = None)?;
        }
        // SAFETY: the device has finished, and no other read starts while this is borrowed.
        Ok(unsafe { std::slice::from_raw_parts(self.buffer.memory.as_ptr(), total) })
    }
}

impl std::fmt::Debug for Reader {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("Reader")
    }
}
