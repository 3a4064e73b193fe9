//! Random requests, from clients that obey no rule, against a real folder.

use std::fs;
use std::os::unix::fs::symlink;
use std::time::Duration;

use proptest::prelude::*;
use rustix::io::Errno;
use tempfile::TempDir;
use volume_protocol::*;

use crate::session::Session;
use crate::tree::{FILES, TRASH, Tree};
use crate::volume::Volume;
use crate::wire::Grant;

const ANY_ROOM: Grant = Grant { room: u64::MAX, used_bytes: 0, free_bytes: 0 };
const NAMES: [&str; 8] = ["a", "b", "c", "out", "..", ".", "a/b", "../secret"];
const PATHS: [&str; 9] = ["", "", "", "a", "b", "a/b", "out", "..", "out/secret"];

/// The folder has a file `secret` beside `files`, and a real symlink `files/out` leads there.
fn scratch(is_volume: bool) -> (TempDir, Volume) {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    [FILES, TRASH].iter().for_each(|name| fs::create_dir(path(name)).unwrap());
    fs::write(path("secret"), "secret").unwrap();
    symlink(folder.path(), path(FILES).join("out")).unwrap();
    let top = fs::File::open(path(if is_volume { "" } else { FILES })).unwrap();
    let volume = Volume::new(Tree::new(top, is_volume, "/proc/self/fd/").unwrap(), false);
    volume.space.grant(ANY_ROOM);
    (folder, volume)
}

fn at(path: &str) -> File {
    File::Path { path: path.as_bytes().to_vec().into(), id: None }
}

fn entry(folder: &str, name: &str) -> Entry {
    Entry { folder: at(folder), name: name.as_bytes().to_vec().into() }
}

fn make(entry: Entry, mode: u32, target: &str, handle: Option<u64>) -> Request {
    let target = target.as_bytes().to_vec().into();
    Request::Make { entry, ownership: Ownership::of_mode(mode), target, handle }
}

fn random_request(random: &mut fastrand::Rng) -> Request {
    let mut random_entry = || entry(random.choice(PATHS).unwrap(), random.choice(NAMES).unwrap());
    let (entry, to, handle) = (random_entry(), random_entry(), random.u64(..4));
    let file = if random.bool() { File::Handle(handle) } else { at(random.choice(PATHS).unwrap()) };
    let (size, modes) = (random.u64(..20_000), [RenameMode::Replace, RenameMode::Exchange]);
    let data = vec![b'x'; random.usize(..9000)].into();
    match random.u8(..15) {
        0 | 1 => make(entry, 0o040_755, "", None),
        2 | 3 => make(entry, 0o104_755, "", Some(handle)),
        4 => make(entry, 0o120_777, random.choice(["..", "/", "../secret"]).unwrap(), None),
        5 => Request::Link { file, entry },
        6 => Request::Remove { entry, is_folder: random.bool() },
        7 => Request::RemoveTree(entry),
        8 => Request::Rename { from: entry, to, mode: random.choice(modes).unwrap() },
        9 => Request::Open { file, handle, writes: random.bool() },
        10 => Request::Write { handle, offset: random.bool().then_some(size), data },
        11 => Request::Change(file, Changes { size: Some(size), ..Changes::default() }),
        12 if random.bool() => Request::Stage { ownership: Ownership::of_mode(0o100_644), handle },
        12 => Request::Publish { handle, entry, replaces: random.bool() },
        13 => Request::Read { handle, offset: 0, size: 6 },
        _ => Request::Close(handle),
    }
}

fn recount(volume: &Volume) -> i64 {
    volume.recount().unwrap();
    let size = volume.space.report(Duration::ZERO).size;
    volume.space.grant(ANY_ROOM);
    size.unwrap_or(0)
}

#[test]
fn no_request_reaches_outside_and_the_count_is_what_a_walk_finds() {
    let mut successes = 0;
    for seed in 0..100 {
        let ((folder, volume), mut random) =
            (scratch(seed % 4 > 0), fastrand::Rng::with_seed(seed));
        let before = recount(&volume);
        let mut sessions = [(); 2].map(|()| Session::new(&volume, true, None));
        for _ in 0..300 {
            let reply = sessions[random.usize(..2)].reply(random_request(&mut random));
            let answer = reply.and_then(|reply| reply.answer.ok());
            assert!(!matches!(&answer, Some(Answer::Data(data)) if **data == *b"secret"), "{seed}");
            successes += usize::from(answer.is_some());
        }
        // For some seeds, deleted and unpublished files are still open.
        let kept = Some(sessions).filter(|_| seed % 2 == 0);
        let growth = volume.space.report(Duration::ZERO).growth;
        assert!(growth == recount(&volume) - before || !volume.tree.is_volume(), "seed {seed}");
        drop(kept);
        assert_eq!(fs::read(folder.path().join("secret")).unwrap(), b"secret", "seed {seed}");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 3, "seed {seed}");
        assert_eq!(fs::read_dir(folder.path().join(TRASH)).unwrap().count(), 0, "seed {seed}");
    }
    assert!(successes > 1000, "{successes}");
}

#[test]
fn a_read_only_session_changes_nothing() {
    let ((_folder, volume), mut random) = (scratch(true), fastrand::Rng::with_seed(1));
    Session::new(&volume, true, None).reply(make(entry("", "a"), 0o100_644, "", None));
    let describe = || [&b""[..], b"a"].map(|path| volume.tree.at(path, None).unwrap().attr.changed);
    let (before, mut session) = (describe(), Session::new(&volume, false, None));
    (0..2000).for_each(|_| drop(session.reply(random_request(&mut random))));
    assert_eq!(describe(), before);
}

#[test]
fn a_tree_that_is_deeper_than_any_path_is_deleted() {
    let (folder, volume) = scratch(true);
    let mut session = Session::new(&volume, true, None);
    let mut call = |request| session.reply(request).unwrap().answer.unwrap();
    call(make(entry("", "a"), 0o040_755, "", None));
    for _ in 0..5000 {
        call(make(entry("", "b"), 0o040_755, "", None));
        let mode = RenameMode::Replace;
        call(Request::Rename { from: entry("", "a"), to: entry("b", "a"), mode });
        call(Request::Rename { from: entry("", "b"), to: entry("", "a"), mode });
    }
    volume.delete_all().unwrap();
    let left = [FILES, TRASH].map(|name| fs::read_dir(folder.path().join(name)).unwrap().count());
    assert_eq!(left, [0, 0]);
}

#[test]
fn a_lock_comes_back_only_if_nobody_has_had_an_exclusive_one_since() {
    let (_folder, volume) = scratch(true);
    Session::new(&volume, true, None).reply(make(entry("", "a"), 0o100_644, "", None));
    let lock = |kind, reclaims| {
        let mut session = Session::new(&volume, true, None);
        session.reply(Request::Open { file: at("a"), handle: 0, writes: true });
        let (owner, lock) = (LockOwner::Posix(1), Lock::whole(kind));
        match session.reply(Request::Lock { handle: 0, owner, lock, reclaims }).unwrap().answer {
            Ok(Answer::Locked(stamp)) => Ok((stamp, session)),
            other => Err(Errno::from_raw_os_error(other.unwrap_err())),
        }
    };
    let (first, holder) = lock(LockKind::Exclusive, None).unwrap();
    assert_eq!(lock(LockKind::Shared, Some(first)).unwrap_err(), Errno::AGAIN);
    drop(holder);
    lock(LockKind::Shared, None).unwrap();
    let second = lock(LockKind::Exclusive, Some(first)).unwrap().0;
    lock(LockKind::Exclusive, None).unwrap();
    assert_eq!(lock(LockKind::Exclusive, Some(second)).unwrap_err(), Errno::STALE);
}

#[test]
fn revoking_a_hosts_folder_deletes_nothing() {
    let (folder, volume) = scratch(false);
    volume.delete_all().unwrap();
    assert_eq!(fs::read_dir(folder.path().join(FILES)).unwrap().count(), 1);
}

proptest! {
    #![proptest_config(sandboxd_fuzz::config(100))]

    #[test]
    fn fuzz_requests(seed: u64, damage in sandboxd_fuzz::damage(&["..", "/", "out"])) {
        let bytes = damage.to(&short_requests(seed));
        let (folder, volume) = scratch(true);
        let (mut session, mut rest) = (Session::new(&volume, true, None), &bytes[..]);
        while let Ok(request) = read_frame(&mut rest) {
            session.reply(request);
        }
        prop_assert_eq!(fs::read(folder.path().join("secret")).unwrap(), b"secret");
    }
}

fn short_requests(seed: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed);
    let frames = std::iter::repeat_with(|| encode(&random_request(&mut random)));
    frames.filter(|frame| frame.len() < 100).take(20).flatten().collect()
}
