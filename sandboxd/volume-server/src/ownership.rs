//! An unprivileged process can't give files away, so a volume keeps each file's owner, mode and
//! type in an extended attribute. Its name and form are those that rootless Podman uses.
//!
//! On the host, a volume therefore has only folders and plain files, with no setuid bit. A symlink
//! is a file that holds its target, so nothing on the host can follow it.

use rustix::fs::FileType;
use volume_protocol::Ownership;

pub const ATTRIBUTE: &str = "user.containers.override_stat";

/// As in `1000:1000:0644:file`.
pub fn format(Ownership { uid, gid, mode, device }: Ownership) -> String {
    // This is how FUSE packs a device's numbers.
    let (major, minor) = ((device >> 8) & 0xfff, (device & 0xff) | ((device >> 12) & 0xf_ff00));
    let kind = match FileType::from_raw_mode(mode) {
        FileType::Directory => "dir".into(),
        FileType::Symlink => "symlink".into(),
        FileType::Fifo => "pipe".into(),
        FileType::Socket => "socket".into(),
        FileType::CharacterDevice => format!("char-{major}-{minor}"),
        FileType::BlockDevice => format!("block-{major}-{minor}"),
        FileType::RegularFile | FileType::Unknown => "file".into(),
    };
    format!("{uid}:{gid}:{:04o}:{kind}", mode & Ownership::PERMISSIONS)
}

pub fn parse(text: &[u8]) -> Option<Ownership> {
    let fields: Vec<_> = str::from_utf8(text).ok()?.split([':', '-']).collect();
    let [uid, gid, permissions, kind, numbers @ ..] = &fields[..] else { return None };
    let kind = match *kind {
        "file" => FileType::RegularFile,
        "dir" => FileType::Directory,
        "symlink" => FileType::Symlink,
        "pipe" => FileType::Fifo,
        "socket" => FileType::Socket,
        "char" => FileType::CharacterDevice,
        "block" => FileType::BlockDevice,
        _ => return None,
    };
    let device = match numbers {
        [major, minor] => {
            let (major, minor): (u32, u32) = (major.parse().ok()?, minor.parse().ok()?);
            (minor & 0xff) | ((major & 0xfff) << 8) | ((minor & 0xf_ff00) << 12)
        }
        _ => 0,
    };
    let permissions = u32::from_str_radix(permissions, 8).ok()? & Ownership::PERMISSIONS;
    let (uid, gid) = (uid.parse().ok()?, gid.parse().ok()?);
    Some(Ownership { uid, gid, mode: kind.as_raw_mode() | permissions, device })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_stays_readable() {
        for (text, mode, device) in [
            ("7:8:4755:file", 0o104_755, 0),
            ("7:8:0700:dir", 0o040_700, 0),
            ("7:8:0777:symlink", 0o120_777, 0),
            ("7:8:0600:pipe", 0o010_600, 0),
            ("7:8:0600:socket", 0o140_600, 0),
            ("7:8:0666:char-1-3", 0o020_666, 0x103),
            ("7:8:0660:block-259-300", 0o060_660, 0x11_032c),
        ] {
            let ownership = Ownership { uid: 7, gid: 8, mode, device };
            assert_eq!((parse(text.as_bytes()), &*format(ownership)), (Some(ownership), text));
        }
        assert_eq!([&b"7:8:0644"[..], b"7:8:0944:file", b"\xff"].map(parse), [None; 3]);
    }
}
