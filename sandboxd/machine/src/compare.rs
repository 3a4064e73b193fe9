//! Finds the files that differ between two guests, by walking both trees at once. A folder that
//! both have unwritten from the same layers is skipped, so the work follows what they have written.
//! Times are ignored, and files of equal size are compared by their digests.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use guest_protocol::compare::{FileContent, FolderEntry, MAX_TEXT_BYTES, ReadContents};
use percent_encoding::percent_decode_str;
use rustix::fs::FileType;
use sandboxd_api::{Change, Diff, FileChange, FileKind, FileState};
use sandboxd_common::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use similar::TextDiff;
use tokio::task::spawn_blocking;

use crate::{Control, Guest};

const MAX_CHANGES: usize = 10_000;
const MAX_PATCHES_BYTES: usize = 8 << 20;
/// For all names and links that are looked at. This bounds the memory that a guest can make us take.
const MAX_WALKED_BYTES: usize = 128 << 20;
/// What each entry counts beside its names.
const ENTRY_BYTES: usize = 128;
/// With one more name, a path is still within Linux's limit.
const MAX_FOLDER_BYTES: usize = 3800;
const MAX_REPLY_BYTES: usize = 32 << 20;
const FOLDERS_PER_CALL: usize = 32;
const FILES_PER_CALL: usize = 256;
const TEXT_BYTES_PER_CALL: u64 = 2 << 20;
/// After this long, a patch is only longer than it need be.
const PATCH_TIMEOUT: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub struct Comparison {
    /// Whether an inode of the layers means the same file in both guests.
    pub has_same_layers: bool,
    /// The names that lead to the only file or folder to compare.
    only: Vec<String>,
    with_patches: bool,
}

/// What the two guests have at one percent-encoded path.
struct Pair {
    path: String,
    depth: usize,
    sides: [Option<FolderEntry>; 2],
}

struct Guests([Control; 2]);

impl Comparison {
    pub fn new(path: Option<&str>, with_patches: bool) -> Result<Self> {
        let path = path.unwrap_or("/");
        let only: Vec<_> =
            path.split('/').filter(|name| !["", "."].contains(name)).map(String::from).collect();
        if !path.starts_with('/') || only.iter().any(|name| name == "..") {
            return Err(Error::Invalid(format!(
                "the path '{path}' must be absolute, and have no '..'"
            )));
        }
        Ok(Self { has_same_layers: false, only, with_patches })
    }

    pub async fn run(&self, before: &Guest, after: &Guest) -> Result<Diff> {
        let (before, after) =
            tokio::try_join!(Control::connect(&before.link), Control::connect(&after.link))?;
        let mut guests = Guests([before, after]);
        let (mut changed, is_too_deep) = self.walk(&mut guests).await?;
        let truncated = is_too_deep || changed.len() > MAX_CHANGES;
        changed.truncate(MAX_CHANGES);
        changed.sort_by_cached_key(|pair| decode(&pair.path));
        let mut changes: Vec<_> = changed.iter().map(Pair::change).collect();
        if self.with_patches {
            for (at, patch) in patches(&mut guests, &changed).await? {
                changes[at].patch = Some(patch);
            }
        }
        Ok(Diff { changes, truncated })
    }

    /// It stops soon after it has found more than [`MAX_CHANGES`]. Shallow paths come first. The
    /// flag says that a folder was too deep to enter.
    async fn walk(&self, guests: &mut Guests) -> Result<(Vec<Pair>, bool)> {
        let mut is_too_deep = false;
        let mut folders = VecDeque::from([(String::new(), 0, [true; 2])]);
        let (mut changed, mut walked_bytes, mut deepest) = (Vec::new(), 0, 0);
        let is_shortcut = |pair: &Pair| self.has_same_layers && pair.is_unwritten();
        while !folders.is_empty() && changed.len() <= MAX_CHANGES {
            let batch: Vec<_> = folders.drain(..folders.len().min(FOLDERS_PER_CALL)).collect();
            let paths = [0, 1].map(|side| {
                Vec::from_iter(batch.iter().filter(|it| it.2[side]).map(|it| format!("{}/", it.0)))
            });
            let mut listings =
                guests.ask::<Vec<FolderEntry>, _>("/listings", paths, |paths| paths).await?;
            let mut undecided = Vec::new();
            for (folder, depth, exists) in batch {
                let mut names = BTreeMap::<_, [_; 2]>::new();
                for side in (0..2).filter(|&side| exists[side]) {
                    for entry in listings[side].next().into_iter().flatten() {
                        if self.only.get(depth).is_none_or(|name| *name == decode(&entry.name)) {
                            walked_bytes += ENTRY_BYTES
                                + folder.len()
                                + entry.name.len()
                                + entry.target.as_ref().map_or(0, String::len);
                            let sides = names.entry(entry.name.clone()).or_default();
                            sides[side] = Some(entry);
                        }
                    }
                }
                if walked_bytes > MAX_WALKED_BYTES {
                    return Err(Error::TooLarge(
                        "there are too many files to compare; give a path".into(),
                    ));
                }
                for (name, sides) in names {
                    let pair = Pair { path: format!("{folder}/{name}"), depth: depth + 1, sides };
                    let is_wanted = pair.depth >= self.only.len();
                    deepest = deepest.max(pair.depth);
                    if is_wanted && is_shortcut(&pair) {
                        continue;
                    }
                    let is_folder = [0, 1].map(|side| pair.kind(side) == Some(FileKind::Dir));
                    if is_folder.contains(&true)
                        && percent_decode_str(&pair.path).count() > MAX_FOLDER_BYTES
                    {
                        is_too_deep = true;
                    } else if is_folder.contains(&true) {
                        folders.push_back((pair.path.clone(), pair.depth, is_folder));
                    }
                    if is_wanted && pair.state(0) != pair.state(1) {
                        changed.push(pair);
                    } else if is_wanted && pair.kind(0) == Some(FileKind::File) && pair.bytes() > 0
                    {
                        undecided.push(pair);
                    }
                }
            }
            while !undecided.is_empty() && changed.len() <= MAX_CHANGES {
                let files = undecided.split_off(undecided.len().saturating_sub(FILES_PER_CALL));
                let contents = guests.contents(&Vec::from_iter(&files), false).await?;
                changed.extend(
                    files
                        .into_iter()
                        .zip(contents)
                        .filter(|(_, both)| differs(both))
                        .map(|it| it.0),
                );
            }
        }
        if deepest < self.only.len() {
            return Err(Error::Invalid(format!(
                "neither state has /{} on its disk; links and volumes are not followed",
                self.only.join("/")
            )));
        }
        Ok((changed, is_too_deep))
    }
}

/// Each comes with its index in `changed`.
async fn patches(guests: &mut Guests, changed: &[Pair]) -> Result<Vec<(usize, String)>> {
    let mut files =
        VecDeque::from_iter((0..changed.len()).filter(|&at| changed[at].may_have_patch()));
    let (mut patches, mut room) = (Vec::new(), MAX_PATCHES_BYTES);
    while !files.is_empty() {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while bytes < TEXT_BYTES_PER_CALL
            && batch.len() < FILES_PER_CALL
            && let Some(at) = files.pop_front()
        {
            bytes += changed[at].bytes();
            batch.push(at);
        }
        let pairs = Vec::from_iter(batch.iter().map(|&at| &changed[at]));
        let contents = guests.contents(&pairs, true).await?;
        for (at, both) in batch.into_iter().zip(contents) {
            let path = decode(&changed[at].path);
            if let Some(patch) = spawn_blocking(move || patch(&path, both)).await? {
                let Some(left) = room.checked_sub(patch.len()) else { return Ok(patches) };
                room = left;
                patches.push((at, patch));
            }
        }
    }
    Ok(patches)
}

fn differs([before, after]: &[Option<FileContent>; 2]) -> bool {
    before.as_ref().map(|it| &it.digest) != after.as_ref().map(|it| &it.digest)
}

/// In the form that `git apply` and `patch -p1` take.
fn patch(path: &str, both: [Option<FileContent>; 2]) -> Option<String> {
    let name = |prefix: &str, side: &Option<FileContent>| match side {
        Some(_) => quote(&format!("{prefix}{path}")),
        None => "/dev/null".into(),
    };
    let (from, to) = (name("a", &both[0]), name("b", &both[1]));
    let is_short = |text: &String| text.len() as u64 <= MAX_TEXT_BYTES;
    let [before, after] =
        both.map(|side| side.map_or(Some(String::new()), |it| it.text.filter(is_short)));
    let (before, after) = (before?, after?);
    // The library's own way to split lines also ends one at a lone carriage return.
    let [before, after] = [&before, &after].map(|text| Vec::from_iter(text.split_inclusive('\n')));
    let diff = TextDiff::configure()
        .timeout(PATCH_TIMEOUT)
        .newline_terminated(true)
        .diff_slices(&before, &after);
    Some(diff.unified_diff().header(&from, &to).to_string()).filter(|patch| !patch.is_empty())
}

/// Keeps a name on one line, as Git does.
fn quote(name: &str) -> String {
    if !name.contains(|letter: char| letter.is_ascii_control() || "\"\\ ".contains(letter)) {
        return name.into();
    }
    let escape = |letter: char| match letter {
        '"' | '\\' => format!("\\{letter}"),
        _ if letter.is_ascii_control() => format!("\\{:03o}", u32::from(letter)),
        _ => letter.into(),
    };
    format!("\"{}\"", name.chars().map(escape).collect::<String>())
}

fn decode(encoded: &str) -> String {
    percent_decode_str(encoded).decode_utf8_lossy().into_owned()
}

impl Pair {
    fn kind(&self, side: usize) -> Option<FileKind> {
        Some(match FileType::from_raw_mode(self.sides[side].as_ref()?.mode) {
            FileType::RegularFile => FileKind::File,
            FileType::Directory => FileKind::Dir,
            FileType::Symlink => FileKind::Symlink,
            _ => FileKind::Other,
        })
    }

    fn state(&self, side: usize) -> Option<FileState> {
        let &FolderEntry { mode, uid, gid, size, ref target, .. } = self.sides[side].as_ref()?;
        let target = target.as_deref().map(decode);
        Some(FileState { kind: self.kind(side)?, size, mode: mode & 0o7777, uid, gid, target })
    }

    /// Of the larger side.
    fn bytes(&self) -> u64 {
        self.sides.iter().flatten().map(|entry| entry.size).max().unwrap_or(0)
    }

    fn is_unwritten(&self) -> bool {
        matches!(&self.sides, [Some(before), Some(after)] if before.layer_inode.is_some() && before == after)
    }

    fn may_have_patch(&self) -> bool {
        (1..=MAX_TEXT_BYTES).contains(&self.bytes())
            && [0, 1].iter().all(|&side| self.kind(side).is_none_or(|kind| kind == FileKind::File))
    }

    fn change(&self) -> FileChange {
        let change = match self.sides {
            [None, _] => Change::Added,
            [_, None] => Change::Removed,
            _ => Change::Modified,
        };
        FileChange {
            path: decode(&self.path),
            change,
            before: self.state(0),
            after: self.state(1),
            patch: None,
        }
    }
}

impl Guests {
    /// Asks each guest about its own `paths`, and returns one answer for each of those.
    async fn ask<T: DeserializeOwned, Body: Serialize>(
        &mut self,
        call: &str,
        paths: [Vec<String>; 2],
        body: impl Fn(Vec<String>) -> Body,
    ) -> Result<[std::vec::IntoIter<T>; 2]> {
        let (counts, bodies, [before, after]) =
            (paths.each_ref().map(Vec::len), paths.map(body), &mut self.0);
        let answers = tokio::try_join!(
            before.post_if_known::<Vec<T>>(call, &bodies[0], MAX_REPLY_BYTES),
            after.post_if_known::<Vec<T>>(call, &bodies[1], MAX_REPLY_BYTES),
        );
        match answers.map_err(|error| Error::Conflict(format!("comparing the files: {error:#}")))? {
            (Some(before), Some(after)) if [before.len(), after.len()] == counts => {
                Ok([before, after].map(Vec::into_iter))
            }
            (Some(_), Some(_)) => {
                Err(Error::Conflict("the guest's agent sent a malformed reply".into()))
            }
            _ => Err(Error::Conflict(
                "a diff needs sandboxes and snapshots from a template that this release has made"
                    .into(),
            )),
        }
    }

    async fn contents(
        &mut self,
        files: &[&Pair],
        with_text: bool,
    ) -> Result<Vec<[Option<FileContent>; 2]>> {
        let paths = [0, 1].map(|side| {
            Vec::from_iter(
                files.iter().filter(|it| it.sides[side].is_some()).map(|it| it.path.clone()),
            )
        });
        let mut answers =
            self.ask("/contents", paths, move |paths| ReadContents { paths, with_text }).await?;
        Ok(files
            .iter()
            .map(|file| {
                [0, 1].map(|side| file.sides[side].as_ref().and_then(|_| answers[side].next()))
            })
            .collect())
    }
}
