//! An open RDMA device, and the address of its port.

use std::ffi::CStr;
use std::net::Ipv6Addr;
use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};

use crate::verbs::{Context, GidEntry, Handle, PortAttr, Verbs, check, verbs};

/// Current cards show each of their ports as a device.
pub const PORT: u8 = 1;
const PORT_ACTIVE: u32 = 4;
const GID_INFINIBAND: u32 = 0;
const GID_ROCE_V2: u32 = 2;

pub struct Device {
    pub(crate) verbs: &'static Verbs,
    pub(crate) context: Handle<Context>,
}

impl Device {
    /// The kernel refuses some calls once the process has changed its credentials, so a process
    /// must confine itself before this.
    pub fn open(name: &str) -> Result<Arc<Self>> {
        let (verbs, mut count) = (verbs()?, 0);
        // SAFETY: it writes only `count`.
        let list = unsafe { (verbs.ibv_get_device_list)(&raw mut count) };
        ensure!(!list.is_null(), "this host's kernel has no RDMA devices");
        // SAFETY: the list has that many, and is freed only below.
        let devices = unsafe { std::slice::from_raw_parts(list, count.try_into()?) };
        let found = devices.iter().find(|&&device| {
            // SAFETY: it is one of the list's.
            let own = unsafe { (verbs.ibv_get_device_name)(device) };
            // SAFETY: a name is a C string inside its device.
            unsafe { CStr::from_ptr(own) }.to_bytes() == name.as_bytes()
        });
        let opened = found.map(|&device| {
            // SAFETY: it is one of the list's.
            let context = unsafe { (verbs.ibv_open_device)(device) };
            Handle::new(context, verbs.ibv_close_device, "opening the RDMA device")
        });
        // SAFETY: an open device needs no list.
        unsafe { (verbs.ibv_free_device_list)(list) };
        let missing = || format!("there is no RDMA device '{name}'; `rdma link` lists them");
        Ok(Arc::new(Self { verbs, context: opened.with_context(missing)?? }))
    }

    /// Its port, and the best of that port's addresses, as they are now.
    pub(crate) fn port(&self) -> Result<(PortAttr, GidEntry)> {
        let (context, mut port) = (self.context.raw(), PortAttr::default());
        // SAFETY: it fills `port`, which is larger than the header's struct.
        let asked = unsafe { (self.verbs.ibv_query_port)(context, PORT, &raw mut port) };
        check(asked, "asking for the RDMA port's state")?;
        ensure!(port.state == PORT_ACTIVE, "the RDMA link is down");
        let entry = |index| {
            let (mut gid, ask) = (GidEntry::default(), self.verbs._ibv_query_gid_ex);
            // SAFETY: it writes at most as many bytes as it is told to.
            let asked =
                unsafe { ask(context, PORT.into(), index, &raw mut gid, 0, size_of::<GidEntry>()) };
            (asked == 0 && [GID_INFINIBAND, GID_ROCE_V2].contains(&gid.gid_type)).then_some(gid)
        };
        // Both sides must choose the same kind, and routers pass no link-local address.
        let rank = |entry: &GidEntry| {
            let address = Ipv6Addr::from(entry.gid);
            (address.to_ipv4_mapped().is_none(), address.is_unicast_link_local())
        };
        let best = (0..port.gid_tbl_len.min(256)).filter_map(entry).min_by_key(rank);
        Ok((port, best.context("the RDMA port has no address of InfiniBand or RoCE v2")?))
    }
}

impl std::fmt::Debug for Device {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("Device")
    }
}
