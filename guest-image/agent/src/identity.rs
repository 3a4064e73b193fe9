//! Applies an identity to the kernel: clock, entropy, hostname and machine id.
#![expect(unsafe_code, reason = "the entropy ioctls have no safe wrapper")]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use anyhow::{Context, Result};
use guest_protocol::Identity;
use rustix::time::{ClockId, clock_settime};

use crate::hosts;

// From linux/random.h.
const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

/// `struct rand_pool_info`, with its buffer.
#[repr(C)]
struct Entropy {
    bits: libc::c_int,
    len: libc::c_int,
    bytes: [u8; 32],
}

/// The places that have the sandbox's name and its machine id.
pub struct Names {
    /// In a VM, `/etc/hostname` and `/etc/machine-id` are in memory, and are opened once. In a
    /// container they are on the disk, since the agent can't mount anything.
    in_memory: Option<[File; 2]>,
    /// Whether the host name resolves only if `/etc/hosts` has it.
    needs_hosts_line: bool,
}

const NAME_FILES: [&str; 2] = ["hostname", "machine-id"];

impl Names {
    pub fn in_memory() -> Result<Self> {
        let files = [mount_memory_file(NAME_FILES[0])?, mount_memory_file(NAME_FILES[1])?];
        Ok(Self { in_memory: Some(files), ..Self::on_disk() })
    }

    pub fn on_disk() -> Self {
        Self { in_memory: None, needs_hosts_line: hosts::is_needed() }
    }

    pub fn set(&self, identity: &Identity) -> Result<()> {
        rustix::system::sethostname(identity.hostname.as_bytes())
            .context("setting the hostname")?;
        for (index, line) in [&identity.hostname, &identity.machine_id].into_iter().enumerate() {
            let path = format!("/etc/{}", NAME_FILES[index]);
            match &self.in_memory {
                Some(files) => {
                    replace(&files[index], line).with_context(|| format!("writing {path}"))?
                }
                // A fork must start even if the disk is full.
                None => drop(std::fs::write(path, format!("{line}\n"))),
            }
        }
        if self.needs_hosts_line {
            let _ = hosts::add_own_name(&identity.hostname);
        }
        Ok(())
    }
}

pub struct Random(File);

impl Random {
    pub fn open() -> io::Result<Self> {
        File::open("/dev/urandom").map(Self)
    }

    /// Adding entropy is not enough: the generator goes on with its old key for up to a minute.
    pub fn reseed(&self, bytes: [u8; 32]) -> Result<()> {
        let entropy = Entropy { bits: 256, len: 32, bytes };
        // SAFETY: the kernel reads two ints and then `len` bytes, all of which `Entropy` holds.
        if unsafe { libc::ioctl(self.0.as_raw_fd(), RNDADDENTROPY, &raw const entropy) } < 0 {
            return Err(io::Error::last_os_error()).context("adding entropy");
        }
        // SAFETY: this request takes no argument.
        if unsafe { libc::ioctl(self.0.as_raw_fd(), RNDRESEEDCRNG) } < 0 {
            return Err(io::Error::last_os_error()).context("reseeding the kernel");
        }
        Ok(())
    }
}

pub fn set_clock(unix_nanos: u64) -> Result<()> {
    clock_settime(ClockId::Realtime, Duration::from_nanos(unix_nanos).try_into()?)
        .context("setting the clock")
}

/// Mounts a file in memory over `/etc/<name>`, so that starting a sandbox writes to no disk.
fn mount_memory_file(name: &str) -> Result<File> {
    let (source, target) = (format!("/dev/.{name}"), format!("/etc/{name}"));
    let file = File::create(&source)?;
    if !std::fs::exists(&target)? {
        File::create(&target)?;
    }
    rustix::mount::mount_bind(&source, &target).with_context(|| format!("covering {target}"))?;
    Ok(file)
}

fn replace(file: &File, line: &str) -> io::Result<()> {
    let text = format!("{line}\n");
    file.write_all_at(text.as_bytes(), 0)?;
    file.set_len(text.len() as u64)
}
