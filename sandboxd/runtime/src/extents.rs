//! Has a VMM map extents over its guest's memory, at a start or after a snapshot.

use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use sandboxd_jail::inside;
use sandboxd_snapshot::{Extent, Extents, GuestRam, Shape};
use sandboxd_swap::{FileRange, REMAPPER_COMMAND, RemapJob, map_ranges};
use tokio::task::spawn_blocking;

use crate::Vm;

fn ranges(ram: &GuestRam, list: &[Extent]) -> Result<Vec<FileRange>> {
    let range = |&Extent { start, bytes, file, offset }| {
        Ok(FileRange { address: ram.address_of(start)?, bytes, file, offset })
    };
    list.iter().map(range).collect()
}

impl Vm {
    /// For a guest that has not run yet. Pages that its VMM has written stay as they are.
    pub(crate) async fn map_extents(&self, extents: Arc<Extents>, shape: Shape) -> Result<()> {
        let jail = self.jailed.handle();
        let map = move || {
            let ram = GuestRam::of(jail.pid(), inside::TEMPLATE, shape.memory_bytes())?;
            map_ranges(jail.pid(), &extents.files, &ranges(&ram, &extents.unwritten_in(&ram)?)?)
        };
        self.trace(map).await.context("mapping the guest's memory")
    }

    /// Replaces a paused guest's own pages by extents that hold the same. If this is cancelled, the
    /// VM must be killed. After a failure, its memory is unharmed or it is dead.
    pub async fn remap(&self, extents: Extents, shape: Shape) -> Result<()> {
        let jail = self.jailed.handle();
        let remap = move || {
            let ram = GuestRam::of(jail.pid(), inside::TEMPLATE, shape.memory_bytes())?;
            let job = serde_json::to_vec(&RemapJob {
                vmm: jail.pid(),
                own_cgroups: jail.swappers_cgroup()?,
                daemon: std::process::id(),
                files: extents.files.iter().map(AsRawFd::as_raw_fd).collect(),
                ranges: ranges(&ram, &extents.list)?,
            })?;
            // This path still works after an upgrade has replaced the file.
            let mut command = Command::new("/proc/self/exe");
            command.arg0("sandboxd").arg(REMAPPER_COMMAND).env_clear();
            command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
            let mut remapper = command.spawn().context("starting a remapper")?;
            let input = remapper.stdin.take();
            // If this fails, the remapper's own error says why.
            input.map(|mut input| std::io::Write::write_all(&mut input, &job));
            let output = remapper.wait_with_output()?;
            let said = String::from_utf8_lossy(&output.stderr);
            ensure!(
                output.status.success(),
                "its remapper failed with {}: {}",
                output.status,
                said.trim()
            );
            Ok(())
        };
        spawn_blocking(remap).await?
    }
}
