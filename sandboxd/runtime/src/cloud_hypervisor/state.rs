//! The files of a Cloud Hypervisor snapshot.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, bail};
use sandboxd_jail::Mount;
use sandboxd_snapshot::{Memory, SavedMemory, Template, WorkingSet, files};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::spec::{OVERLAY, in_slot, in_template};
use crate::state_folder::StateFolder;

const CONFIG_FILE: &str = "config.json";
const STATE_FILE: &str = "state.json";
pub const MEMORY_FILE: &str = "memory-ranges";
// Only a patched Cloud Hypervisor reads these files.
pub const STATE_ONLY_FILE: &str = "state-only";
const PREFAULT_FILE: &str = "memory-prefault";

/// The contents of the two JSON files, which our snapshots store as their device state.
#[derive(Debug, Serialize, Deserialize)]
pub struct Devices {
    config: String,
    state: String,
}

impl Devices {
    /// Reads both files, and fails if either is truncated.
    pub fn read(folder: &StateFolder) -> Result<Self> {
        let read = |name| -> Result<String> {
            let text = String::from_utf8(folder.read(name)?)?;
            serde_json::from_str::<serde::de::IgnoredAny>(&text).context(name)?;
            Ok(text)
        };
        Ok(Self { config: read(CONFIG_FILE)?, state: read(STATE_FILE)? })
    }

    fn write(self, folder: &Mount) -> Result<()> {
        for (name, text) in [(CONFIG_FILE, self.config), (STATE_FILE, hold_clock(&self.state))] {
            folder.create_file(name)?.write_all(text.as_bytes())?;
        }
        Ok(())
    }
}

/// Fills `folder` for a restore, and returns the still empty memory file.
///
/// Cloud Hypervisor copies that file's data over the guest's memory and skips its holes. `folder`
/// must be a tmpfs, which has holes exactly where nothing was written. Other file systems may turn
/// zeros into holes, or allocate blocks around a write.
pub fn lay_out(folder: &Mount, memory: &SavedMemory, bytes: u64) -> Result<File> {
    serde_json::from_slice::<Devices>(&memory.devices)?.write(folder)?;
    let pages = folder.create_file(MEMORY_FILE)?;
    pages.set_len(bytes)?;
    Ok(pages)
}

/// Writes the snapshot's pages to the file that [`lay_out`] has created. Blocks on disk I/O.
pub fn fill(pages: File, memory: &SavedMemory) -> Result<File> {
    memory.write_into(&pages)?;
    if pages.metadata()?.blocks() * 512 > memory.bytes() {
        crate::sysctl::check_shmem_huge_pages().map_err(anyhow::Error::msg)?;
        bail!("the tmpfs for its pages has filled the holes between them");
    }
    Ok(pages)
}

/// Clears the flags of the saved KVM clock, so that the guest's clock resumes where it stopped.
///
/// If the flags are set, KVM advances the clock by the snapshot's age. All timers would then fire
/// at once, and the first release's agent has one that thaws the commands before they are reseeded.
/// The clock is a `kvm_clock_data`, saved as a list of bytes with the flags at offset 8.
fn hold_clock(state: &str) -> String {
    const CLOCK: &str = r#"\"clock\":{\"Kvm\":["#;
    let Some((before, clock)) = state.rsplit_once(CLOCK) else {
        return state.into();
    };
    let bytes =
        clock.splitn(10, ',').enumerate().map(|(at, byte)| if at == 8 { "0" } else { byte });
    [before, CLOCK, &bytes.collect::<Vec<_>>().join(",")].concat()
}

/// Writes the list of pages to prefault. It uses guest physical addresses, which skip the 1 GiB
/// hole below 4 GiB.
pub fn list_working_set(folder: &Mount, set: &WorkingSet) -> Result<()> {
    let line = |pages: &Range<u64>| {
        let start = pages.start << 12;
        format!(
            "{} {}\n",
            if start < 3 << 30 { start } else { start + (1 << 30) },
            (pages.end - pages.start) << 12
        )
    };
    let text: String = set.pages_of(files::MEMORY).iter().map(line).collect();
    Ok(folder.create_file(PREFAULT_FILE)?.write_all(text.as_bytes())?)
}

pub fn copy_from_template(folder: &Mount, template: &Template) -> Result<()> {
    let read = |name| std::fs::read_to_string(template.folder.join(files::STATE).join(name));
    Devices { config: read(CONFIG_FILE)?, state: read(STATE_FILE)? }.write(folder)
}

/// Turns the configuration that a template booted with into that of its clones.
pub fn adapt(template: &Template) -> Result<()> {
    let path = template.folder.join(files::STATE).join(CONFIG_FILE);
    let mut config: Value = serde_json::from_slice(&std::fs::read(&path)?)?;
    let mut changes = vec![
        ("/disks/0/path", json!(in_slot(OVERLAY))),
        ("/disks/0/image_type", json!("Qcow2")),
        ("/disks/0/backing_files", json!(true)),
    ];
    if template.manifest.memory == Memory::Mmap {
        changes.push(("/memory/zones/0/file", json!(in_template(files::MEMORY))));
        changes.push(("/memory/zones/0/shared", json!(false)));
    }
    for (pointer, value) in changes {
        *config
            .pointer_mut(pointer)
            .with_context(|| format!("{} has no {pointer}", path.display()))? = value;
    }
    Ok(std::fs::write(path, serde_json::to_vec(&config)?)?)
}
