//! The section `[clients]` of the config file. `packaging/config.toml` explains each key.

use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::{Result, ensure};
use sandboxd_common::seconds;
use serde::Deserialize;

/// What a quiet stream from a sandbox is taken to hold in its buffers.
pub const STREAM_BYTES: usize = 64 << 10;
const MIN_BUFFER_MIB: u32 = 16;
const MIN_CONNECTIONS: u32 = 16;
const MAX_ANONYMOUS_BYTES: usize = 32 << 20;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ClientLimits {
    pub key_requests_per_second: NonZeroU32,
    pub sandbox_requests_per_second: NonZeroU32,
    pub address_requests_per_second: NonZeroU32,
    pub open_requests: NonZeroU32,
    pub connections: u32,
    pub connections_per_address: NonZeroU32,
    /// The default is an eighth of the memory.
    pub buffer_mib: Option<u32>,
    pub head_seconds: NonZeroU32,
}

/// The limits as they apply on this host.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub bytes: usize,
    /// The part of `bytes` for connections that are known only by their address.
    pub anonymous_bytes: usize,
    pub sockets: usize,
    pub connections_per_address: usize,
    pub open_requests: usize,
    pub head_timeout: Duration,
}

impl Default for ClientLimits {
    fn default() -> Self {
        let positive = |number| NonZeroU32::new(number).expect("not zero");
        Self {
            key_requests_per_second: positive(2000),
            sandbox_requests_per_second: positive(20_000),
            address_requests_per_second: positive(500),
            open_requests: positive(16_384),
            connections: 65_536,
            connections_per_address: positive(4096),
            buffer_mib: None,
            head_seconds: positive(30),
        }
    }
}

impl ClientLimits {
    pub fn check(&self) -> Result<()> {
        ensure!(
            self.buffer_mib.is_none_or(|mib| mib >= MIN_BUFFER_MIB),
            "clients.buffer_mib must be at least {MIN_BUFFER_MIB}"
        );
        ensure!(
            self.connections >= MIN_CONNECTIONS,
            "clients.connections must be at least {MIN_CONNECTIONS}"
        );
        Ok(())
    }

    pub(super) fn capacity(&self, memory_bytes: u64, max_files: u64) -> Capacity {
        let size = |number: u64| usize::try_from(number).unwrap_or(usize::MAX);
        let bytes = size(self.buffer_mib.map_or(memory_bytes / 8, |mib| u64::from(mib) << 20));
        // Sandboxes need descriptors too.
        let sockets = size(u64::from(self.connections).min(max_files / 3 * 2));
        // One account is refused more requests before its quiet ones would have to be closed.
        let open_requests = (sockets / 3).min(bytes / 2 / STREAM_BYTES);
        Capacity {
            bytes,
            anonymous_bytes: (bytes / 4).min(MAX_ANONYMOUS_BYTES),
            sockets,
            connections_per_address: self.connections_per_address.get() as usize,
            open_requests: open_requests.min(self.open_requests.get() as usize),
            head_timeout: seconds(self.head_seconds),
        }
    }
}
