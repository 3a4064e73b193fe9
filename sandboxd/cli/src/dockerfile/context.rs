//! The folder that COPY reads from, less what `.dockerignore` names.

use std::fs::{self, File};
use std::io::{ErrorKind, Seek};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use walkdir::{DirEntry, WalkDir};

use super::ignore::Ignore;

pub struct Context {
    root: PathBuf,
    ignore: Ignore,
}

pub struct Upload {
    pub tar: File,
    /// It covers names, modes and contents, and not times.
    pub hash: String,
    /// Whether it has only some of the folder's files.
    pub is_partial: bool,
}

impl Context {
    pub fn open(root: &Path, dockerfile: &Path) -> Result<Self> {
        let own = dockerfile.with_added_extension("dockerignore");
        let file = if own.exists() { own } else { root.join(".dockerignore") };
        let text = match fs::read_to_string(&file) {
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            text => text.with_context(|| format!("reading {}", file.display()))?,
        };
        Ok(Self {
            ignore: Ignore::parse(&text).with_context(|| format!("reading {}", file.display()))?,
            root: root.canonicalize().with_context(|| format!("opening {}", root.display()))?,
        })
    }

    /// Packs the files whose paths start with one of `sources`, or else all.
    pub fn pack(&self, sources: Option<&[String]>) -> Result<Upload> {
        let entries = self.walk(sources)?;
        // A source that is a link, or that lies behind one, may lead to any other file.
        let is_on_the_way = |entry: &DirEntry| {
            let (name, sources) =
                (self.name_of(entry).as_os_str().as_bytes(), sources.unwrap_or_default());
            sources
                .iter()
                .any(|source| overlap(name, source) && entry.depth() <= source.split('/').count())
        };
        if entries.iter().any(|entry| entry.path_is_symlink() && is_on_the_way(entry)) {
            return self.pack(None);
        }
        let (mut tar, mut hasher) =
            (tar::Builder::new(tempfile::tempfile()?), blake3::Hasher::new());
        tar.follow_symlinks(false);
        for entry in &entries {
            let (path, name) = (entry.path(), self.name_of(entry));
            let mut append = || {
                let facts = entry.metadata()?;
                let content = match facts.file_type() {
                    kind if kind.is_file() => {
                        blake3::Hasher::new().update_reader(File::open(path)?)?.finalize()
                    }
                    kind if kind.is_symlink() => {
                        blake3::hash(fs::read_link(path)?.as_os_str().as_bytes())
                    }
                    kind if kind.is_dir() => blake3::hash(b""),
                    _ => return Ok(()),
                };
                hasher
                    .update(name.as_os_str().as_bytes())
                    .update(b"\0")
                    .update(&facts.mode().to_le_bytes())
                    .update(content.as_bytes());
                tar.append_path_with_name(path, name)
            };
            append().with_context(|| format!("reading {}", path.display()))?;
        }
        let mut tar = tar.into_inner()?;
        tar.rewind()?;
        Ok(Upload { tar, hash: hasher.finalize().to_string(), is_partial: sources.is_some() })
    }

    fn walk(&self, sources: Option<&[String]>) -> Result<Vec<DirEntry>> {
        let is_kept = |entry: &DirEntry| self.ignore.keeps(self.name_of(entry));
        let is_needed = |entry: &DirEntry| {
            let name = self.name_of(entry).as_os_str().as_bytes();
            sources.is_none_or(|all| all.iter().any(|source| overlap(name, source)))
        };
        let has_exceptions = self.ignore.has_exceptions();
        let entries = WalkDir::new(&self.root).min_depth(1).sort_by_file_name().into_iter();
        let mut entries = entries
            .filter_entry(|entry| is_needed(entry) && (has_exceptions || is_kept(entry)))
            .collect::<Result<Vec<_>, _>>()?;
        entries.retain(is_kept);
        Ok(entries)
    }

    fn name_of<'a>(&self, entry: &'a DirEntry) -> &'a Path {
        entry.path().strip_prefix(&self.root).unwrap_or(entry.path())
    }
}

/// Whether a path starts with `source`, or is a folder above it.
fn overlap(path: &[u8], source: &str) -> bool {
    let rest = source.as_bytes().strip_prefix(path);
    path.starts_with(source.as_bytes()) || rest.is_some_and(|rest| rest.starts_with(b"/"))
}
