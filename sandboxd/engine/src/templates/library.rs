//! The templates' folders. One stays while somebody holds its [`Template`] or the database names
//! it, and goes in the same two steps as a snapshot.

use std::collections::{HashMap, HashSet};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use anyhow::{Context, Result};
use guest_image::{AGENT, Cache, Debian, Kernel, link_or_copy, write_initramfs};
use parking_lot::Mutex;
use sandboxd_jail::create_open_dir;
use sandboxd_snapshot::{Files, Isolation, Manifest, Template, files};
use tokio::task::spawn_blocking;

#[derive(Debug)]
pub struct Library {
    pub folder: PathBuf,
    pub cache: Cache,
    pub debian: Debian,
    held: Mutex<Held>,
}

#[derive(Debug, Default)]
struct Held {
    templates: HashMap<String, Vec<Weak<Template>>>,
    marked: HashSet<String>,
}

impl Held {
    fn hold(&mut self, template: Template) -> Arc<Template> {
        let (id, template) = (template.id(), Arc::new(template));
        self.marked.remove(&id);
        self.templates.entry(id).or_default().push(Arc::downgrade(&template));
        template
    }
}

impl Library {
    pub fn new(folder: PathBuf, cache: Cache, debian: Debian) -> Self {
        Self { folder, cache, debian, held: Mutex::default() }
    }

    pub fn open(&self, id: &str) -> Result<Arc<Template>> {
        let template = Template::open(self.folder.join(id))?;
        let template = self.held.lock().hold(template);
        // From here on it can't be removed, but it may have been since it was read.
        let manifest = template.folder.join(files::MANIFEST);
        fs::metadata(&manifest).with_context(|| format!("reading {}", manifest.display()))?;
        Ok(template)
    }

    /// A new folder, with all that a guest boots from but its disk. Links share their pages.
    pub async fn draft(&self, manifest: Manifest, layers: Vec<PathBuf>) -> Result<Arc<Template>> {
        let folder = self.folder.join(uuid::Uuid::new_v4().to_string());
        let template = self.held.lock().hold(Template { folder, manifest });
        let (cache, debian) = (self.cache.clone(), self.debian.clone());
        spawn_blocking(move || {
            let folder = &template.folder;
            create_open_dir(folder).with_context(|| format!("creating {}", folder.display()))?;
            layers
                .iter()
                .zip(template.layer_paths())
                .try_for_each(|(from, to)| link_or_copy(from, &to))?;
            if template.manifest.hypervisor.isolation() == Isolation::Vm {
                let kernel = Kernel::get(&cache, &debian)?;
                link_or_copy(&kernel.image(), &folder.join(files::KERNEL))?;
                write_initramfs(&kernel, &folder.join(files::INITRAMFS))
                    .context("writing the initramfs")?;
            } else {
                fs::write(folder.join(files::AGENT), AGENT).context("writing the agent")?;
                create_open_dir(&folder.join(files::PAGES))?;
            }
            for file in fs::read_dir(folder)? {
                let file = file?;
                if file.file_type()?.is_file() {
                    let mode = files::mode(file.file_name().as_ref());
                    fs::set_permissions(file.path(), Permissions::from_mode(mode))?;
                }
            }
            Ok(template)
        })
        .await?
    }

    /// Makes another node's template this one's own. No collection may be under way. It blocks.
    pub fn install(&self, seen: &Template, files: &Files) -> Result<Arc<Template>> {
        self.open(&seen.id()).or_else(|_| {
            Template { folder: self.folder.join(seen.id()), ..seen.clone() }.install(files)?;
            self.open(&seen.id())
        })
    }

    /// The folders, finished or not.
    pub fn list(&self) -> Result<Vec<String>> {
        let names = fs::read_dir(&self.folder)?;
        names.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    /// Of those, the ones that nobody holds.
    pub fn mark_unused(&self) -> Result<Vec<String>> {
        let listed = self.list()?;
        let held = &mut *self.held.lock();
        held.templates.retain(|_, holders| {
            holders.retain(|holder| holder.strong_count() > 0);
            !holders.is_empty()
        });
        let is_unheld =
            |id: &String| id.parse::<uuid::Uuid>().is_ok() && !held.templates.contains_key(id);
        held.marked = listed.into_iter().filter(is_unheld).collect();
        Ok(held.marked.iter().cloned().collect())
    }

    /// Removes it if it is still condemned. The database must have been asked since. It blocks.
    pub fn remove(&self, id: &str) -> Result<()> {
        let (folder, mut held) = (self.folder.join(id), self.held.lock());
        if !held.marked.remove(id) {
            return Ok(());
        }
        // Now it can't be opened. An unfinished one has no manifest.
        let _ = fs::remove_file(folder.join(files::MANIFEST));
        drop(held);
        fs::remove_dir_all(&folder).with_context(|| format!("removing {}", folder.display()))
    }
}
