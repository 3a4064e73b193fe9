//! Reads `/proc/meminfo`, the guest's or the host's.

use std::io;

#[derive(Debug)]
pub struct Meminfo(String);

impl Meminfo {
    pub fn read() -> io::Result<Self> {
        std::fs::read_to_string("/proc/meminfo").map(Self)
    }

    pub fn bytes(&self, key: &str) -> io::Result<u64> {
        let kib = self.0.lines().find_map(|line| {
            let value = line.strip_prefix(key)?.strip_prefix(':')?.strip_suffix("kB")?;
            value.trim().parse::<u64>().ok()
        });
        kib.map(|kib| kib << 10).ok_or_else(|| io::Error::other(format!("meminfo has no {key}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_matches_whole() {
        let meminfo = Meminfo("SwapCached: 9 kB\nCachedMore: 7 kB\nCached:   4 kB\n".into());
        assert_eq!(meminfo.bytes("Cached").unwrap(), 4096);
        assert!(meminfo.bytes("Cache").is_err());
    }
}
