//! A VMM's output, kept in a memfd of fixed size. Writes past the end fail, so a guest that floods
//! its console costs nothing, and the VMM never waits for a reader.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

const BYTES: usize = 64 << 10;
const TAIL_CHARS: usize = 600;

#[derive(Debug)]
pub struct Log(File);

impl Log {
    pub fn new(name: &str) -> io::Result<Self> {
        let file = File::from(memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        file.set_len(BYTES as u64)?;
        fcntl_add_seals(&file, SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL)?;
        Ok(Self(file))
    }

    /// Opens the log that a running process has as descriptor `fd`.
    pub fn of_process(pid: u32, fd: u32) -> io::Result<Self> {
        let path = format!("/proc/{pid}/fd/{fd}");
        // The VMM may have put anything there, and opening a FIFO would block.
        if std::fs::read_link(&path)?.as_os_str().as_encoded_bytes().starts_with(b"/memfd:") {
            return File::open(path).map(Self);
        }
        Self::new("lost")
    }

    pub fn writer(&self) -> io::Result<File> {
        self.0.try_clone()
    }

    /// Returns the end of the log as one line without control characters. If the guest's kernel has
    /// panicked, the summary starts at the line that gives the cause.
    pub fn summary(&self) -> String {
        // Most logs stay empty, and each is polled every few seconds, so avoid the read.
        if self.0.metadata().is_ok_and(|file| file.blocks() == 0) {
            return String::new();
        }
        let mut bytes = vec![0; BYTES];
        let length = self.0.read_at(&mut bytes, 0).unwrap_or(0);
        let text = String::from_utf8_lossy(&bytes[..length]);
        let is_cause = |line: &&str| line.starts_with("Error: ") || line.contains("Kernel panic");
        let text = match text.lines().position(|line| is_cause(&line)) {
            Some(first) => text
                .lines()
                .skip(first)
                .take_while(|line| !line.contains("CPU:"))
                .collect::<Vec<_>>()
                .join(" "),
            None => text.into_owned(),
        };
        let words: Vec<_> = text
            .split(|c: char| c.is_control() || c == ' ')
            .filter(|word| !word.is_empty())
            .collect();
        let line = words.join(" ");
        line.chars().skip(line.chars().count().saturating_sub(TAIL_CHARS)).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_flood_stops_at_the_end_and_escapes_stay_out_of_the_summary() {
        let log = Log::new("test").unwrap();
        let mut writer = log.writer().unwrap();
        writer.write_all(b"one\r\n\x1b[2Jtwo").unwrap();
        assert_eq!(log.summary(), "one [2Jtwo");

        assert!(writer.write_all(&[b'x'; BYTES]).is_err());
        assert!(writer.set_len(2 * BYTES as u64).is_err());
        assert_eq!(writer.metadata().unwrap().len(), BYTES as u64);
    }
}
