//! The part of libibverbs' binary interface that we use. The names are those of its `verbs.h`.

use std::ffi::{c_char, c_int, c_void};
use std::io;
use std::ptr::NonNull;
use std::sync::LazyLock;

use anyhow::{Context as _, Result, anyhow};
use libloading::Library;

pub const ACCESS_LOCAL_WRITE: c_int = 1;
pub const ACCESS_REMOTE_READ: c_int = 4;

type Opaque = *mut c_void;

/// The header's inline functions call the driver through this table.
#[repr(C)]
pub struct Context {
    _before: [usize; 12],
    pub poll_cq: unsafe extern "C" fn(Opaque, c_int, *mut Wc) -> c_int,
    pub req_notify_cq: unsafe extern "C" fn(Opaque, c_int) -> c_int,
    _between: [usize; 12],
    pub post_send: unsafe extern "C" fn(*mut Qp, *const SendWr, *mut *const SendWr) -> c_int,
}

#[repr(C)]
pub struct Mr {
    _before: [u32; 9],
    pub lkey: u32,
    pub rkey: u32,
}

#[repr(C)]
pub struct Qp {
    _before: [u32; 13],
    pub qp_num: u32,
}

#[repr(C)]
pub struct CompChannel {
    _context: Opaque,
    pub fd: c_int,
}

#[derive(Default)]
#[repr(C)]
pub struct PortAttr {
    pub state: u32,
    _max_mtu: u32,
    pub active_mtu: u32,
    pub gid_tbl_len: u32,
    _between: [u16; 9],
    pub lid: u16,
    _after: [u64; 4],
}

#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub struct GidEntry {
    pub gid: [u8; 16],
    pub gid_index: u32,
    _port_num: u32,
    pub gid_type: u32,
    _ndev_ifindex: u32,
}

#[derive(Default)]
#[repr(C)]
pub struct QpInitAttr {
    pub qp_context: usize,
    pub send_cq: Opaque,
    pub recv_cq: Opaque,
    pub srq: usize,
    /// Requests to send and to receive, their buffers, and inline bytes.
    pub cap: [u32; 5],
    pub qp_type: u32,
    pub sq_sig_all: c_int,
}

#[derive(Default)]
#[repr(C, align(8))]
pub struct AhAttr {
    pub dgid: [u8; 16],
    pub flow_label: u32,
    pub sgid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: [u8; 2],
    pub dlid: u16,
    pub sl_path_and_rate: [u8; 3],
    pub is_global: u8,
    pub port_num: u8,
}

#[derive(Default)]
#[repr(C)]
pub struct QpAttr {
    pub qp_state: u32,
    pub cur_qp_state: u32,
    pub path_mtu: u32,
    pub mig_state_qkey_and_psns: [u32; 4],
    pub dest_qp_num: u32,
    pub qp_access_flags: c_int,
    pub cap: [u32; 5],
    pub ah_attr: AhAttr,
    pub alt_ah_attr: AhAttr,
    pub pkeys_and_draining: [u16; 3],
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: u8,
    pub port_num: u8,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rest: [u32; 3],
}

#[repr(C)]
pub struct Sge {
    pub addr: u64,
    pub length: u32,
    pub lkey: u32,
}

#[derive(Default)]
#[repr(C)]
pub struct SendWr {
    pub wr_id: u64,
    pub next: *const SendWr,
    pub sg_list: *const Sge,
    pub num_sge: c_int,
    pub opcode: u32,
    pub send_flags: u32,
    pub imm_data: u32,
    pub remote_addr: u64,
    pub rkey: u32,
    pub rest: [u32; 19],
}

#[derive(Default)]
#[repr(C)]
pub struct Wc {
    _wr_id: u64,
    pub status: u32,
    _rest: [u32; 9],
}

/// These are what a C compiler makes of the header.
const _: () = {
    use std::mem::offset_of;
    assert!(offset_of!(Context, poll_cq) == 96 && offset_of!(Context, post_send) == 208);
    assert!(offset_of!(Mr, rkey) == 40 && offset_of!(Qp, qp_num) == 52);
    assert!(offset_of!(PortAttr, lid) == 34 && size_of::<GidEntry>() == 32);
    assert!(offset_of!(QpInitAttr, qp_type) == 52 && size_of::<QpInitAttr>() == 64);
    assert!(offset_of!(AhAttr, dlid) == 24 && offset_of!(AhAttr, is_global) == 29);
    assert!(offset_of!(QpAttr, qp_access_flags) == 32 && offset_of!(QpAttr, ah_attr) == 56);
    assert!(offset_of!(QpAttr, port_num) == 129 && size_of::<QpAttr>() == 144);
    assert!(offset_of!(SendWr, rkey) == 48 && size_of::<SendWr>() == 128 && size_of::<Wc>() == 48);
};

macro_rules! functions {
    ($($name:ident($($parameter:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Verbs {
            $(pub $name: unsafe extern "C" fn($($parameter),*) $(-> $result)?,)*
            _library: Library,
        }

        fn load() -> Result<Verbs, libloading::Error> {
            // SAFETY: the library's initializers have no preconditions.
            let library = unsafe { Library::new("libibverbs.so.1") }?;
            Ok(Verbs {
                // SAFETY: the type is the header's, and the library stays loaded.
                $($name: *unsafe { library.get(stringify!($name).as_bytes()) }?,)*
                _library: library,
            })
        }
    };
}

functions! {
    ibv_get_device_list(*mut c_int) -> *mut Opaque;
    ibv_free_device_list(*mut Opaque);
    ibv_get_device_name(Opaque) -> *const c_char;
    ibv_open_device(Opaque) -> *mut Context;
    ibv_close_device(*mut Context) -> c_int;
    ibv_query_port(*mut Context, u8, *mut PortAttr) -> c_int;
    _ibv_query_gid_ex(*mut Context, u32, u32, *mut GidEntry, u32, usize) -> c_int;
    ibv_alloc_pd(*mut Context) -> Opaque;
    ibv_dealloc_pd(Opaque) -> c_int;
    ibv_reg_mr_iova(Opaque, *const u8, usize, u64, c_int) -> *mut Mr;
    ibv_dereg_mr(*mut Mr) -> c_int;
    ibv_create_comp_channel(*mut Context) -> *mut CompChannel;
    ibv_destroy_comp_channel(*mut CompChannel) -> c_int;
    ibv_create_cq(*mut Context, c_int, Opaque, *mut CompChannel, c_int) -> Opaque;
    ibv_destroy_cq(Opaque) -> c_int;
    ibv_get_cq_event(*mut CompChannel, *mut Opaque, *mut Opaque) -> c_int;
    ibv_ack_cq_events(Opaque, u32);
    ibv_create_qp(Opaque, *mut QpInitAttr) -> *mut Qp;
    ibv_destroy_qp(*mut Qp) -> c_int;
    ibv_modify_qp(*mut Qp, *mut QpAttr, c_int) -> c_int;
    ibv_wc_status_str(u32) -> *const c_char;
}

pub fn verbs() -> Result<&'static Verbs> {
    static VERBS: LazyLock<Result<Verbs, libloading::Error>> = LazyLock::new(load);
    VERBS.as_ref().map_err(|why| anyhow!("{why}; on Debian, install ibverbs-providers"))
}

/// An object of the library's, which is destroyed when this is dropped. Its owner must drop it before
/// the objects that it was made from.
#[derive(Debug)]
pub struct Handle<T>(NonNull<T>, unsafe extern "C" fn(*mut T) -> c_int);

// SAFETY: libibverbs may be called from any number of threads at once.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: likewise.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// `made` is what a call has just returned, and `destroy` must be the function for it.
    pub fn new(
        made: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
        doing: &'static str,
    ) -> Result<Self> {
        let made = NonNull::new(made).ok_or_else(io::Error::last_os_error).context(doing)?;
        Ok(Self(made, destroy))
    }

    pub fn raw(&self) -> *mut T {
        self.0.as_ptr()
    }

    pub fn get(&self) -> &T {
        // SAFETY: it lives as long as this does, and the library never changes the fields in `T`.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: nothing uses it any more.
        unsafe { self.1(self.0.as_ptr()) };
    }
}

/// For the calls that return an error's number.
pub fn check(result: c_int, doing: &'static str) -> Result<()> {
    match result {
        0 => Ok(()),
        number => Err(io::Error::from_raw_os_error(number)).context(doing),
    }
}
