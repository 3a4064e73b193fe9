//! The folders of this node's templates, and which of them some code holds.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use anyhow::Context;
use parking_lot::Mutex;
use sandboxd_common::Result;
use sandboxd_snapshot::{Files, Manifest, Template, files};

#[derive(Debug)]
pub struct TemplateStore {
    pub folder: PathBuf,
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

impl TemplateStore {
    pub(crate) fn new(folder: PathBuf) -> Result<Self> {
        fs::create_dir_all(&folder).with_context(|| format!("creating {}", folder.display()))?;
        Ok(Self { folder, held: Mutex::default() })
    }

    pub fn open(&self, id: &str) -> Result<Arc<Template>> {
        let template = Template::open(self.folder.join(id))?;
        let template = self.held.lock().hold(template);
        // From here on it can't be removed, but it may have been since it was read.
        let manifest = template.folder.join(files::MANIFEST);
        fs::metadata(&manifest).with_context(|| format!("reading {}", manifest.display()))?;
        Ok(template)
    }

    /// Names and holds a new template. Creating and filling its folder is up to the caller.
    pub fn allocate(&self, manifest: Manifest) -> Arc<Template> {
        let folder = self.folder.join(uuid::Uuid::new_v4().to_string());
        self.held.lock().hold(Template { folder, manifest })
    }

    /// Makes a local copy of another node's template. The caller must hold off garbage collection.
    /// This blocks the thread.
    pub fn install(&self, remote: &Template, files: &Files) -> Result<Arc<Template>> {
        self.open(&remote.id()).or_else(|_| {
            Template { folder: self.folder.join(remote.id()), ..remote.clone() }.install(files)?;
            self.open(&remote.id())
        })
    }

    /// The ids of all folders, finished or not.
    pub fn list(&self) -> Result<Vec<String>> {
        let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        let names = fs::read_dir(&self.folder).and_then(|all| all.map(|it| it.map(name)).collect());
        Ok(names.with_context(|| format!("reading {}", self.folder.display()))?)
    }

    /// The first step of garbage collection: marks the folders that nobody holds, and returns them.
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

    /// The second step: removes a folder if it is still marked. The caller must have found, since
    /// the first step, that no row refers to it. This blocks the thread.
    pub fn remove(&self, id: &str) -> Result<()> {
        let (folder, mut held) = (self.folder.join(id), self.held.lock());
        if !held.marked.remove(id) {
            return Ok(());
        }
        // Without its manifest it can't be opened. An unfinished one has none.
        let _ = fs::remove_file(folder.join(files::MANIFEST));
        drop(held);
        Ok(fs::remove_dir_all(&folder).with_context(|| format!("removing {}", folder.display()))?)
    }
}
