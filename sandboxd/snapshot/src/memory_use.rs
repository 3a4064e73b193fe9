//! Measures how much memory a guest shares with its template, and how much it has copied on write.

use std::fs;
use std::io;

use crate::mappings::Mapping;

/// What a VMM costs the host, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct MemoryUse {
    /// The pages of the template that the guest has written to.
    pub guest_private_bytes: u64,
    /// The pages of the template that the guest has only read.
    pub guest_shared_bytes: u64,
    /// The pages that the guest maps from snapshots and has not written, in memory or not.
    pub guest_stored_bytes: u64,
    /// All of the process's unshared memory: the guest's private pages and the VMM's own.
    pub private_bytes: u64,
    /// Its private memory, plus its share of each page that others map too.
    pub proportional_bytes: u64,
    pub page_table_bytes: u64,
    /// How much more it would use if it had its own copy of each template page that it maps.
    pub saved_bytes: u64,
}

impl MemoryUse {
    /// `folder` is the template's folder as the process sees it.
    pub fn of(pid: u32, folder: &str) -> io::Result<Self> {
        Self::read(pid, Some(folder)).map(|(used, _)| used)
    }

    /// Measures a container, in which every mapping counts as the guest's. `own_bytes` is the
    /// memory of its cgroup, which includes /dev/shm and counts each page once, however many
    /// processes have inherited it.
    pub fn of_all(pids: &[u32], own_bytes: u64) -> Self {
        let each: Vec<_> = pids.iter().filter_map(|&pid| Self::read(pid, None).ok()).collect();
        let own =
            Self { guest_private_bytes: own_bytes, private_bytes: own_bytes, ..Self::default() };
        let file_bytes: u64 = each.iter().map(|(_, file_bytes)| file_bytes).sum();
        let all = each.into_iter().fold(own, |sum, (used, _)| Self {
            guest_shared_bytes: sum.guest_shared_bytes + used.guest_shared_bytes,
            proportional_bytes: sum.proportional_bytes + used.proportional_bytes,
            page_table_bytes: sum.page_table_bytes + used.page_table_bytes,
            saved_bytes: sum.saved_bytes + used.saved_bytes,
            ..sum
        });
        // What no process maps, such as a file in /dev/shm, is in nobody's share.
        Self { proportional_bytes: all.proportional_bytes.max(own_bytes + file_bytes), ..all }
    }

    /// With no folder, it also returns the process's share of the pages of files.
    fn read(pid: u32, folder: Option<&str>) -> io::Result<(Self, u64)> {
        // A container chooses the names of its processes and files, which may not be UTF-8.
        let read = |name| {
            fs::read(format!("/proc/{pid}/{name}"))
                .map(|it| String::from_utf8_lossy(&it).into_owned())
        };
        let field = |text: &str, name| {
            text.lines().filter_map(size).find(|field| field.0 == name).map_or(0, |field| field.1)
        };
        let smaps = read(if folder.is_some() { "smaps" } else { "smaps_rollup" })?;
        let page_table_bytes = field(&read("status")?, "VmPTE");
        let file_bytes = if folder.is_some() { 0 } else { field(&smaps, "Pss_File") };
        Ok((Self { page_table_bytes, ..Self::parse(&smaps, folder) }, file_bytes))
    }

    fn parse(smaps: &str, folder: Option<&str>) -> Self {
        let (mut used, mut in_template, mut in_pack) = (Self::default(), false, false);
        for line in smaps.lines() {
            if let Some(mapping) = Mapping::parse(line) {
                in_template = folder.is_none_or(|folder| mapping.file_in(folder).is_some())
                    || mapping.is_extent();
                in_pack = folder.is_some() && mapping.pack().is_some();
            }
            // `Private_Dirty` would also count file pages that only this process maps.
            match size(line) {
                Some(("Size", bytes)) if in_pack => used.guest_stored_bytes += bytes,
                Some(("Pss", bytes)) => {
                    used.proportional_bytes += bytes;
                    used.saved_bytes -= if in_template { bytes } else { 0 };
                }
                Some(("Rss", bytes)) if in_template => {
                    used.guest_shared_bytes += bytes;
                    used.saved_bytes += bytes;
                }
                Some((field @ ("Anonymous" | "Swap"), bytes)) => {
                    used.private_bytes += bytes;
                    used.guest_stored_bytes -= if in_pack { bytes } else { 0 };
                    if in_template {
                        used.guest_private_bytes += bytes;
                        used.guest_shared_bytes -= if field == "Swap" { 0 } else { bytes };
                    }
                }
                _ => {}
            }
        }
        used
    }
}

fn size(line: &str) -> Option<(&str, u64)> {
    let (name, kib) = line.strip_suffix(" kB")?.split_once(':')?;
    Some((name, kib.trim().parse::<u64>().ok()? << 10))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_written_pages_of_the_template_are_the_guests_own() {
        let smaps = "\
7f00-8f00 rw-p 00001000 fe:00 12      /template/memory
Rss:   100 kB
Pss:    40 kB
Anonymous: 30 kB
Swap:    2 kB
9000-a000 rw-p 00000000 00:00 0 
Rss:    8 kB
Pss:    8 kB
Anonymous: 8 kB
a000-b000 r--p 00000000 fe:00 13      /templates-are-not-this
Rss:    64 kB
Pss:    1 kB
b000-f000 rw-p 00000000 fe:00 14      /data/packs/ab (deleted)
Size:   16 kB
Rss:     4 kB
Pss:     4 kB
Anonymous: 4 kB
";
        let expected = MemoryUse {
            guest_private_bytes: 36 << 10,
            guest_stored_bytes: 12 << 10,
            guest_shared_bytes: 70 << 10,
            private_bytes: 44 << 10,
            proportional_bytes: 53 << 10,
            page_table_bytes: 0,
            saved_bytes: 60 << 10,
        };
        assert_eq!(MemoryUse::parse(smaps, Some("/template")), expected);
    }
}
