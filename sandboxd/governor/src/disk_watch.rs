//! Decides when one sandbox must wait for disk space. It has no I/O.

use crate::member::DiskHold;

/// What a sandbox may still write when its team has no room left. Commands that only read, or that
/// delete, make its file system write a little too.
const GRACE_BYTES: u64 = 4 << 20;
/// A sandbox that waits goes on when its team has this much room.
const RESUME_BYTES: u64 = 16 << 20;
/// The space that is allocated ahead of a writer is this many times what it has just written.
const RUNWAY_FACTOR: u64 = 4;
const RUNWAY_BYTES: (u64, u64) = (8 << 20, 256 << 20);

#[derive(Debug, Default)]
pub struct DiskWatch {
    /// Its disk's size when it was last looked at, and when its team ran out of room.
    last_bytes: Option<u64>,
    short_at_bytes: Option<u64>,
    is_held: bool,
}

impl DiskWatch {
    /// Notes its disk's size. If that has grown, returns how much to allocate ahead of it.
    pub fn note(&mut self, bytes: u64, team_left: u64) -> Option<u64> {
        let before = self.last_bytes.replace(bytes).unwrap_or(bytes);
        if team_left >= RESUME_BYTES {
            (self.short_at_bytes, self.is_held) = (None, false);
        } else if team_left == 0 {
            self.is_held |= bytes > *self.short_at_bytes.get_or_insert(before) + GRACE_BYTES;
        }
        let grown = bytes.checked_sub(before).filter(|&grown| grown > 0)?;
        Some((grown * RUNWAY_FACTOR).clamp(RUNWAY_BYTES.0, RUNWAY_BYTES.1))
    }

    pub fn hold(&self) -> DiskHold {
        if self.is_held { DiskHold::Share } else { DiskHold::None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_sandbox_that_writes_much_waits_and_only_until_there_is_room() {
        let mut watch = DiskWatch::default();
        for (mib, left_mib, waits) in [
            (100, 50, false),
            (149, 1, false),
            (150, 0, false),
            (153, 0, false),
            (154, 0, true),
            (154, 8, true),
            (154, 16, false),
            (170, 0, true),
        ] {
            watch.note(mib << 20, left_mib << 20);
            assert_eq!(watch.hold() == DiskHold::Share, waits, "at {mib} MiB");
        }
    }
}
