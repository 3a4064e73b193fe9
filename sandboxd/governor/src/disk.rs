//! Keeps guests' writes from ever finding the data folder full. A guest's kernel would take that
//! for a broken disk, lose what it had cached, and make its file system read-only.
//!
//! A sandbox that writes past its team's allowance is frozen, well before the folder is full. If
//! something else fills the folder, three more things protect the writers until they are frozen
//! too: QEMU stops its VM by itself, space is allocated ahead of a Cloud Hypervisor's writes, and a
//! file that holds part of the reserve is deleted.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use rustix::fs::{FallocateFlags, fallocate};
use sandboxd_admission::Admission;
use sandboxd_runtime::DiskKind;

use crate::member::DiskHold;
use crate::sample::Sample;

/// The ballast is one part in this many of the reserve, and goes when less than half as much is
/// free.
const BALLAST_SHARE: u64 = 4;
/// With less free, any write could fail.
const FULL_BYTES: u64 = 8 << 20;

#[derive(Debug)]
pub struct DiskGuard {
    folder: PathBuf,
    admission: Arc<Admission>,
    ballast: Option<File>,
    /// From when the ballast is deleted until there is room for it again.
    is_ballast_spent: bool,
    is_full: bool,
}

impl DiskGuard {
    pub fn new(folder: PathBuf, admission: Arc<Admission>) -> Self {
        Self { folder, admission, ballast: None, is_ballast_spent: false, is_full: false }
    }

    /// Freezes and thaws the writers. If any are writing, returns the least that one may still add.
    pub fn check(&mut self, samples: &mut [Sample], now: Instant) -> Result<Option<u64>> {
        let mut by_team = HashMap::<_, u64>::new();
        for sample in samples.iter() {
            *by_team.entry(sample.member.team.clone()).or_default() +=
                sample.disk_bytes + sample.runway_bytes;
        }
        let teams: Vec<_> = by_team.keys().cloned().collect();
        self.admission.set_running_disk_bytes(by_team);
        let left: HashMap<_, _> =
            teams.iter().map(|it| (it, self.admission.storage_left(it))).collect();
        self.check_free_space(samples)?;

        let mut least = None;
        for sample in samples {
            let (member, left) = (&sample.member, left[&sample.member.team]);
            let Some(guest) = &member.guest else {
                continue;
            };
            if sample.is_writing(now) {
                least = Some(left.min(least.unwrap_or(u64::MAX)));
            }
            if let Some(runway) = sample.disk.note(sample.disk_bytes, left)
                && guest.disk.kind == DiskKind::Appended
                && left > 0
            {
                // Without it, the sandbox has only the ballast to protect it.
                let _ = allocate_past_end(&guest.disk.path, runway.min(left / 2));
            }
            let could_fail =
                self.is_full && (sample.could_lose_writes() || sample.state.has_found_disk_full);
            if sample.state.has_found_disk_full && !self.is_full {
                member.update(|state| state.has_found_disk_full = false);
            }
            // Whatever has filled the folder may take the rest before the next look.
            let is_exposed = self.is_ballast_spent && sample.could_lose_writes();
            let hold = match (could_fail, is_exposed) {
                (true, _) => DiskHold::Full,
                (false, true) => DiskHold::Share,
                (false, false) => sample.disk.hold(),
            };
            if hold != sample.state.disk_hold {
                member.update(|state| state.disk_hold = hold);
                match hold {
                    DiskHold::None => {
                        tracing::info!(parent: &member.span, "it has disk space again")
                    }
                    _ => tracing::warn!(parent: &member.span, "it waits for disk space"),
                }
            }
        }
        Ok(least)
    }

    /// Whether so little is free that the ballast must go.
    pub fn needs_ballast(&self) -> bool {
        let least = self.reserve_bytes() / BALLAST_SHARE / 2;
        self.ballast.is_some() && self.admission.free_disk_bytes().is_ok_and(|free| free < least)
    }

    fn reserve_bytes(&self) -> u64 {
        u64::from(self.admission.limits.disk_reserve_mib) << 20
    }

    fn check_free_space(&mut self, samples: &[Sample]) -> Result<()> {
        if self.needs_ballast() {
            (self.ballast, self.is_ballast_spent) = (None, true);
            tracing::error!(
                "something has filled the data folder, so sandboxes that write must wait"
            );
            // What containers have cached must be written before the room is taken again.
            for member in samples.iter().filter(|it| it.dirty_bytes > 0).map(|it| &it.member) {
                let path =
                    format!("/proc/{}/root{}", member.jail.pid(), sandboxd_container::MOUNTED);
                if !member.is_vm()
                    && let Ok(disk) = File::open(path)
                {
                    std::thread::Builder::new().spawn(move || rustix::fs::syncfs(disk))?;
                }
            }
        }
        let (reserve, free) = (self.reserve_bytes(), self.admission.free_disk_bytes()?);
        let size = reserve / BALLAST_SHARE;
        if self.ballast.is_none() && size > 0 && free > reserve {
            self.is_ballast_spent = false;
            let ballast = tempfile::tempfile_in(&self.folder)?;
            self.ballast =
                fallocate(&ballast, FallocateFlags::empty(), 0, size).ok().map(|()| ballast);
        }
        self.is_full = free < if self.is_full { 2 * FULL_BYTES } else { FULL_BYTES };
        Ok(())
    }
}

fn allocate_past_end(path: &Path, bytes: u64) -> io::Result<()> {
    let file = File::options().write(true).open(path)?;
    Ok(fallocate(&file, FallocateFlags::KEEP_SIZE, file.metadata()?.len(), bytes)?)
}
