//! The first bytes of a shared device, which say whose it is. They are written once.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::{Advice, fadvise};
use sandboxd_store::random_hex;
use serde::{Deserialize, Serialize};

const MAGIC: &[u8] = b"sandboxd shared device\n";
const FORMAT: u32 = 1;
/// Extents begin after this much.
pub const HEADER_BYTES: usize = 2 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub struct Header {
    format: u32,
    pub cluster_id: String,
    /// The database knows the device's extents by this.
    pub id: String,
}

impl Header {
    /// Returns none for a blank device.
    pub fn read(device: &File) -> Result<Option<Self>> {
        let mut bytes = vec![0; HEADER_BYTES];
        // Another host may have written it since this one last read it.
        fadvise(device, 0, None, Advice::DontNeed)?;
        device.read_exact_at(&mut bytes, 0)?;
        if bytes.iter().all(|byte| *byte == 0) {
            return Ok(None);
        }
        let text = bytes.strip_prefix(MAGIC).and_then(|rest| rest.split(|it| *it == 0).next());
        let text = text.context("it has other data; if that may go, zero its first 2 MiB")?;
        let format = &serde_json::from_slice::<serde_json::Value>(text)?["format"];
        ensure!(*format == FORMAT, "it has format {format}, not {FORMAT}; upgrade sandboxd");
        Ok(Some(serde_json::from_slice(text)?))
    }
}

/// Gives a blank device to a cluster.
pub fn format_device(path: &Path, cluster_id: &str) -> Result<()> {
    let format = || {
        let device = File::options().read(true).write(true).open(path)?;
        ensure!(Header::read(&device)?.is_none(), "it has been formatted already");
        let header =
            Header { format: FORMAT, cluster_id: cluster_id.into(), id: random_hex::<16>() };
        device.write_all_at(&[MAGIC, &serde_json::to_vec(&header)?].concat(), 0)?;
        Ok(device.sync_all()?)
    };
    format().with_context(|| format!("formatting {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_blank_device_is_formatted_and_a_later_format_is_refused() {
        let device = tempfile::NamedTempFile::new().unwrap();
        let (file, refusal) =
            (device.as_file(), || format!("{:#}", format_device(device.path(), "c").unwrap_err()));
        file.write_all_at(b"x", HEADER_BYTES as u64 - 1).unwrap();
        assert!(refusal().contains("other data"));
        file.write_all_at(&[0], HEADER_BYTES as u64 - 1).unwrap();
        format_device(device.path(), "c").unwrap();
        assert_eq!(Header::read(file).unwrap().unwrap().cluster_id, "c");
        assert!(refusal().contains("already"));
        file.write_all_at(&[MAGIC, b"{\"format\":2}\0"].concat(), 0).unwrap();
        assert!(refusal().contains("format 2"));
    }
}
