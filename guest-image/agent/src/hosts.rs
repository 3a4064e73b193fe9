//! Keeps the sandbox's own name in `/etc/hosts`, beside whatever else the file has.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use guest_protocol::GUEST_IP;

const MARK: &[u8] = b"# this sandbox\n";
const LOOPBACK: &[u8] = b"127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n";

/// With nss-myhostname, which the stock templates have, the name resolves already. A start then
/// writes to no disk.
pub fn is_needed() -> bool {
    let settings = fs::read_to_string("/etc/nsswitch.conf").unwrap_or_default();
    !settings.lines().any(|line| line.starts_with("hosts:") && line.contains("myhostname"))
}

pub fn add_own_name(name: &str) -> io::Result<()> {
    let mut file =
        File::options().read(true).write(true).create(true).truncate(false).open("/etc/hosts")?;
    let mut old = Vec::new();
    file.read_to_end(&mut old)?;
    let new = with_name(&old, name);
    // It is not truncated first, so a full disk loses none of the user's lines.
    file.write_all_at(&new, 0)?;
    file.set_len(new.len() as u64)
}

fn with_name(old: &[u8], name: &str) -> Vec<u8> {
    let lines = old.split_inclusive(|&byte| byte == b'\n').filter(|line| !line.ends_with(MARK));
    let mut new: Vec<u8> = lines.flatten().copied().collect();
    match new.last() {
        None => new.extend(LOOPBACK),
        Some(b'\n') => {}
        Some(_) => new.push(b'\n'),
    }
    [&new, format!("{GUEST_IP}\t{name} ").as_bytes(), MARK].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_line_is_replaced() {
        let first = with_name(b"10.0.0.1 db\r\n\xff", "parent");
        let second = with_name(&[&first[..], b"10.0.0.2 cache\n"].concat(), "child");
        let expected = b"10.0.0.1 db\r\n\xff\n10.0.0.2 cache\n169.254.0.21\tchild # this sandbox\n";
        assert_eq!(second, expected);
        assert!(with_name(b"", "a").starts_with(b"127.0.0.1\tlocalhost\n"));
    }
}
