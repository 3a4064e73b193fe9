//! Creates tap devices.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use crate::check;

/// `struct ifreq`, as `TUNSETIFF` reads it.
#[repr(C, align(8))]
struct TapRequest {
    name: [u8; libc::IFNAMSIZ],
    flags: u16,
    rest: [u8; 22],
}

const _: () = assert!(size_of::<TapRequest>() == size_of::<libc::ifreq>());

/// Creates a tap with virtio-net headers in this thread's network namespace.
///
/// Fails if the name is taken, so a tap that an earlier VMM has made persistent is never reused.
pub fn create(name: &str) -> io::Result<OwnedFd> {
    if name.len() >= libc::IFNAMSIZ {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let tun = File::options().read(true).write(true).open("/dev/net/tun")?;
    let flags = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR | libc::IFF_TUN_EXCL;
    let flags = u16::try_from(flags).expect("these flags have 16 bits");
    let mut request = TapRequest { name: [0; libc::IFNAMSIZ], flags, rest: [0; 22] };
    request.name[..name.len()].copy_from_slice(name.as_bytes());
    // SAFETY: the kernel reads and writes one `ifreq`, whose size and layout `request` has.
    check(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, &raw mut request) })?;
    Ok(tun.into())
}
