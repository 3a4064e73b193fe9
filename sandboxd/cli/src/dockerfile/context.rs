//! The folder that COPY reads from, less what `.dockerignore` names.

use std::fs::{self, File};
use std::io::{ErrorKind, Seek};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use globset::{GlobBuilder, GlobMatcher};
use walkdir::{DirEntry, WalkDir};

use super::ignore::Ignore;

/// In an upload, what a folder or several sources have put there.
const MERGED: &str = "files";

pub struct Context {
    root: PathBuf,
    ignore: Ignore,
}

pub struct Upload {
    pub tar: File,
    /// It covers names, modes and contents, and not times.
    pub hash: String,
    /// What to copy of it.
    pub source: String,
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

    /// A folder stands for what is in it, as in Docker.
    pub fn pack(&self, sources: &[String]) -> Result<Upload> {
        let matches =
            sources.iter().map(|source| self.find(source)).collect::<Result<Vec<_>>>()?.concat();
        ensure!(
            !matches.is_empty(),
            "nothing matches {}, or .dockerignore leaves it out",
            sources.join(" ")
        );
        let (mut tar, mut hasher) =
            (tar::Builder::new(tempfile::tempfile()?), blake3::Hasher::new());
        tar.follow_symlinks(false);
        let mut source = PathBuf::from(MERGED);
        tar.append_dir(MERGED, &self.root)?;
        for found in &matches {
            let real = found.canonicalize()?;
            ensure!(
                real.starts_with(&self.root),
                "{} leads out of {}",
                found.display(),
                self.root.display()
            );
            let mut name = PathBuf::from(MERGED);
            if !real.is_dir() {
                name.push(found.file_name().unwrap_or_default());
                source = if matches.len() == 1 { name.clone() } else { source };
            }
            for entry in self.walk(&real, usize::MAX)? {
                let (path, facts) = (entry.path(), entry.metadata()?);
                let name: PathBuf = name.join(path.strip_prefix(&real)?).components().collect();
                let content = match facts.file_type() {
                    kind if kind.is_file() => {
                        blake3::Hasher::new().update_reader(File::open(path)?)?.finalize()
                    }
                    kind if kind.is_symlink() => {
                        blake3::hash(fs::read_link(path)?.as_os_str().as_bytes())
                    }
                    kind if kind.is_dir() => blake3::hash(b""),
                    _ => continue,
                };
                hasher
                    .update(name.as_os_str().as_bytes())
                    .update(b"\0")
                    .update(&facts.mode().to_le_bytes())
                    .update(content.as_bytes());
                tar.append_path_with_name(path, &name)
                    .with_context(|| format!("reading {}", path.display()))?;
            }
        }
        let mut tar = tar.into_inner()?;
        tar.rewind()?;
        Ok(Upload {
            tar,
            hash: hasher.finalize().to_string(),
            source: source.display().to_string(),
        })
    }

    fn find(&self, source: &str) -> Result<Vec<PathBuf>> {
        let name = relative(source);
        ensure!(!name.starts_with(".."), "{source} is outside {}", self.root.display());
        let exact = self.root.join(&name);
        if exact.exists() || !source.contains(['*', '?', '[']) {
            ensure!(
                exact.exists() && !self.walk(&exact, usize::MAX)?.is_empty(),
                "{source} is not there, or .dockerignore leaves it out"
            );
            return Ok(vec![exact]);
        }
        let (pattern, all) = (matcher(&name)?, self.walk(&self.root, name.components().count())?);
        let is_match = |path: &PathBuf| {
            *path != self.root
                && path.strip_prefix(&self.root).is_ok_and(|name| pattern.is_match(name))
        };
        Ok(all.into_iter().map(DirEntry::into_path).filter(is_match).collect())
    }

    fn walk(&self, top: &Path, depth: usize) -> Result<Vec<DirEntry>> {
        let has_exceptions = self.ignore.has_exceptions();
        let entries = WalkDir::new(top).max_depth(depth).sort_by_file_name().into_iter();
        let mut entries = entries
            .filter_entry(|entry| has_exceptions || self.is_kept(entry.path()))
            .collect::<Result<Vec<_>, _>>()?;
        entries.retain(|entry| self.is_kept(entry.path()));
        Ok(entries)
    }

    fn is_kept(&self, path: &Path) -> bool {
        self.ignore.keeps(path.strip_prefix(&self.root).unwrap_or(path))
    }
}

fn relative(text: &str) -> PathBuf {
    Path::new(text)
        .components()
        .filter(|part| matches!(part, Component::Normal(_) | Component::ParentDir))
        .collect()
}

fn matcher(pattern: &Path) -> Result<GlobMatcher> {
    Ok(GlobBuilder::new(&pattern.to_string_lossy())
        .literal_separator(true)
        .build()?
        .compile_matcher())
}
