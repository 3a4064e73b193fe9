//! A template's folder. Once sealed it never changes.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::{Isolation, Manifest, Memory, files};

#[derive(Clone, Debug)]
pub struct Template {
    pub folder: PathBuf,
    pub manifest: Manifest,
}

impl Template {
    /// Opens a sealed template, and checks that none of its files is missing or cut short.
    pub fn open(folder: PathBuf) -> Result<Self> {
        let read = || -> Result<Manifest> {
            let manifest = Manifest::parse(&fs::read(folder.join(files::MANIFEST))?)?;
            let sizes: BTreeMap<PathBuf, u64> =
                serde_json::from_slice(&fs::read(folder.join(files::SIZES))?)?;
            for (name, size) in sizes {
                let found =
                    fs::metadata(folder.join(&name)).with_context(|| name.display().to_string())?;
                ensure!(
                    found.len() == size,
                    "{} has {} bytes, not {size}",
                    name.display(),
                    found.len()
                );
            }
            Ok(manifest)
        };
        let manifest =
            read().with_context(|| format!("opening the template in {}", folder.display()))?;
        Ok(Self { folder, manifest })
    }

    /// Writes the manifest, makes every file read-only and root's, and syncs it all to disk.
    pub fn seal(&self) -> Result<()> {
        let seal = || -> Result<()> {
            fs::write(
                self.folder.join(files::MANIFEST),
                serde_json::to_vec_pretty(&self.manifest)?,
            )?;
            let mut sizes = BTreeMap::new();
            make_read_only(&self.folder, Path::new(""), &mut sizes)?;
            sizes.remove(Path::new(files::SIZES));
            fs::write(self.folder.join(files::SIZES), serde_json::to_vec_pretty(&sizes)?)?;
            make_read_only(&self.folder, Path::new(files::SIZES), &mut sizes)?;
            Ok(File::open(&self.folder)?.sync_all()?)
        };
        seal().with_context(|| format!("saving the template in {}", self.folder.display()))
    }

    /// The name of its folder.
    pub fn id(&self) -> String {
        self.folder.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// The paths of the layers, lowest first.
    pub fn layer_paths(&self) -> Vec<PathBuf> {
        self.manifest.layers.iter().map(|name| self.folder.join(name)).collect()
    }

    /// Whether both have the very same files for their layers.
    pub fn has_layers_of(&self, other: &Self) -> bool {
        use std::os::unix::fs::MetadataExt;
        let files = |template: &Self| -> Option<Vec<_>> {
            let identify = |path: PathBuf| path.metadata().ok().map(|it| (it.dev(), it.ino()));
            template.layer_paths().into_iter().map(identify).collect()
        };
        self.id() == other.id() || files(self).is_some_and(|own| Some(own) == files(other))
    }

    /// The length of each layer, lowest first.
    pub fn layer_lengths(&self) -> io::Result<Vec<u64>> {
        self.layer_paths().iter().map(|path| Ok(path.metadata()?.len())).collect()
    }

    /// Makes this template's folder out of hard links to the files of a template of another image,
    /// with `layers` in place of that one's. Blocks until it is synced.
    pub fn link_with_layers(&self, source: &Self, layers: Vec<PathBuf>) -> Result<()> {
        let mut links = source.files()?;
        links.retain(|(name, _)| {
            ![files::MANIFEST, files::SIZES].contains(&&**name)
                && !source.manifest.layers.contains(name)
        });
        links.extend(self.manifest.layers.iter().cloned().zip(layers));
        self.install(&links).context("linking the template's files")?;
        self.seal()
    }

    /// The files that clones map.
    pub fn mapped_files(&self) -> impl Iterator<Item = &str> {
        let is_vm = self.manifest.hypervisor.isolation() == Isolation::Vm;
        let memory = (is_vm && self.manifest.memory == Memory::Mmap).then_some(files::MEMORY);
        memory.into_iter().chain(self.manifest.layers.iter().map(String::as_str))
    }
}

fn make_read_only(root: &Path, name: &Path, sizes: &mut BTreeMap<PathBuf, u64>) -> io::Result<()> {
    let path = root.join(name);
    let found = fs::symlink_metadata(&path)?;
    let mode = if found.is_dir() {
        for child in fs::read_dir(&path)? {
            make_read_only(root, &name.join(child?.file_name()), sizes)?;
        }
        0o755
    } else if found.is_file() {
        sizes.insert(name.into(), found.len());
        // It is another template's too, or the cache's, and so has been synced.
        if found.nlink() > 1 && (found.uid(), found.mode() & 0o7777) == (0, files::mode(name)) {
            return Ok(());
        }
        files::mode(name)
    } else {
        // A VMM wrote part of this folder, so links and special files are not trusted.
        return Err(io::Error::other(format!("{} is not a regular file", path.display())));
    };
    let file = File::open(&path)?;
    fchown(&file, Some(0), Some(0))?;
    file.set_permissions(Permissions::from_mode(mode))?;
    file.sync_all()
}
