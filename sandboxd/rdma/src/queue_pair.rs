//! One end of a reliable connection.

use std::ffi::{CStr, c_int, c_void};
use std::os::fd::BorrowedFd;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use serde::{Deserialize, Serialize};

use crate::device::{Device, PORT};
use crate::verbs::{AhAttr, CompChannel, Handle, Qp, QpAttr, QpInitAttr, SendWr, Wc, check};

pub const MAX_REQUESTS: u16 = 64;
const RELIABLE_CONNECTION: u32 = 2;
const READS_AT_ONCE: u8 = 8;
/// A packet is sent again after 4 µs times two to this power, which is half a second.
const RETRY_EXPONENT: u8 = 17;
const RETRIES: u8 = 3;
/// Each has a state, and the mask of the attributes that `ibv_modify_qp(3)` requires for it.
const INIT: (u32, c_int) = (1, 1 | 1 << 3 | 1 << 4 | 1 << 5);
const READY_TO_RECEIVE: (u32, c_int) =
    (2, 1 | 1 << 7 | 1 << 8 | 1 << 12 | 1 << 15 | 1 << 17 | 1 << 20);
const READY_TO_SEND: (u32, c_int) = (3, 1 | 1 << 9 | 1 << 10 | 1 << 11 | 1 << 13 | 1 << 16);

/// What the other end must know of this one. It passes between nodes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Endpoint {
    gid: [u8; 16],
    lid: u16,
    mtu: u32,
    queue_pair: u32,
}

/// The fields are dropped in this order.
pub struct QueuePair {
    pair: Handle<Qp>,
    completions: Handle<c_void>,
    channel: Handle<CompChannel>,
    device: Arc<Device>,
    gid_index: u8,
    pub endpoint: Endpoint,
}

impl QueuePair {
    /// The caller must drop it before its protection `domain`.
    pub fn new(device: &Arc<Device>, domain: &Handle<c_void>) -> Result<Self> {
        let (verbs, context, (port, gid)) = (device.verbs, device.context.raw(), device.port()?);
        // SAFETY: the context is open.
        let channel = unsafe { (verbs.ibv_create_comp_channel)(context) };
        let channel = Handle::new(channel, verbs.ibv_destroy_comp_channel, "making a channel")?;
        let create = verbs.ibv_create_cq;
        // SAFETY: the channel outlives the queue.
        let queue = unsafe { create(context, MAX_REQUESTS.into(), null_mut(), channel.raw(), 0) };
        let completions = Handle::new(queue, verbs.ibv_destroy_cq, "making a completion queue")?;
        let mut settings = QpInitAttr {
            send_cq: queue,
            recv_cq: queue,
            cap: [MAX_REQUESTS.into(), 1, 1, 1, 0],
            qp_type: RELIABLE_CONNECTION,
            ..QpInitAttr::default()
        };
        // SAFETY: the domain and the queue outlive the pair.
        let pair = unsafe { (verbs.ibv_create_qp)(domain.raw(), &raw mut settings) };
        let pair = Handle::new(pair, verbs.ibv_destroy_qp, "making a queue pair")?;
        let (mtu, queue_pair) = (port.active_mtu, pair.get().qp_num);
        let endpoint = Endpoint { gid: gid.gid, lid: port.lid, mtu, queue_pair };
        let (device, gid_index) = (device.clone(), gid.gid_index.try_into()?);
        Ok(Self { pair, completions, channel, device, gid_index, endpoint })
    }

    /// `access` says what the other end may do to this one's regions.
    pub fn connect(&self, to: &Endpoint, access: c_int) -> Result<()> {
        let mut settings = QpAttr {
            path_mtu: to.mtu.min(self.endpoint.mtu),
            dest_qp_num: to.queue_pair,
            qp_access_flags: access,
            ah_attr: AhAttr {
                dgid: to.gid,
                sgid_index: self.gid_index,
                hop_limit: 64,
                dlid: to.lid,
                is_global: 1,
                port_num: PORT,
                ..AhAttr::default()
            },
            max_rd_atomic: READS_AT_ONCE,
            max_dest_rd_atomic: READS_AT_ONCE,
            port_num: PORT,
            timeout: RETRY_EXPONENT,
            retry_cnt: RETRIES,
            ..QpAttr::default()
        };
        for (state, mask) in [INIT, READY_TO_RECEIVE, READY_TO_SEND] {
            settings.qp_state = state;
            let modify = self.device.verbs.ibv_modify_qp;
            // SAFETY: it only reads the settings.
            check(unsafe { modify(self.pair.raw(), &raw mut settings, mask) }, "connecting")?;
        }
        Ok(())
    }

    /// Posts a list of requests of which only the last asks for a completion, and waits for that.
    ///
    /// # Safety
    ///
    /// The list must be valid. After a failure, the device may write to the requests' buffers until
    /// this is dropped.
    pub unsafe fn run(&self, first: *const SendWr, time_limit: Duration) -> Result<()> {
        let (verbs, driver) = (self.device.verbs, self.device.context.get());
        let (queue, mut refused, mut completion) = (self.completions.raw(), null(), Wc::default());
        // SAFETY: the queue is alive.
        check(unsafe { (driver.req_notify_cq)(queue, 0) }, "asking for completions")?;
        // SAFETY: the caller vouches for the list.
        check(unsafe { (driver.post_send)(self.pair.raw(), first, &raw mut refused) }, "reading")?;
        // SAFETY: the channel keeps its descriptor open.
        let channel = unsafe { BorrowedFd::borrow_raw(self.channel.get().fd) };
        let (mut waiting, limit) = ([PollFd::new(&channel, PollFlags::IN)], time_limit.try_into()?);
        let ready = rustix::io::retry_on_intr(|| poll(&mut waiting, Some(&limit)))?;
        ensure!(ready > 0, "no answer came in {time_limit:?}");
        let (mut notified, mut unused) = (null_mut(), null_mut());
        let take = verbs.ibv_get_cq_event;
        // SAFETY: it writes only those two pointers.
        let taken = unsafe { take(self.channel.raw(), &raw mut notified, &raw mut unused) };
        ensure!(taken == 0, "the completion's event is lost");
        // SAFETY: one event has just been taken from this queue.
        unsafe { (verbs.ibv_ack_cq_events)(queue, 1) };
        // SAFETY: it fills at most one completion.
        let found = unsafe { (driver.poll_cq)(queue, 1, &raw mut completion) };
        ensure!(found == 1, "the completion is lost");
        if completion.status != 0 {
            // SAFETY: it takes any number.
            let why = unsafe { (verbs.ibv_wc_status_str)(completion.status) };
            // SAFETY: that is a static C string.
            bail!("{}", unsafe { CStr::from_ptr(why) }.to_string_lossy());
        }
        Ok(())
    }
}
