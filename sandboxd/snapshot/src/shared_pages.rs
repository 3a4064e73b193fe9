//! The pages that a template's clones map from another template's memory file.
//!
//! Templates boot the same kernel and the same agent, so over half of one's working set equals the
//! other's, at the same addresses. The host then caches those pages once.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::fs::{Advice, fadvise};

use crate::page::{PAGE, PAGE_BYTES, union};
use crate::{Extents, Shape, Template, WorkingSet, files};

/// A shorter run is not worth a mapping.
const LEAST_RUN_PAGES: u64 = 8;
const BATCH_PAGES: usize = 64;

#[derive(Debug)]
pub struct SharedPages {
    source: Arc<Template>,
    pages: Vec<Range<u64>>,
}

impl SharedPages {
    /// Compares the working set `set` of `template` with `source`. A VMM can read all of a file that it
    /// maps, so that must be a template which anybody may run. Blocks on disk I/O.
    pub fn find(template: &Template, set: &WorkingSet, source: Arc<Template>) -> io::Result<Self> {
        let (own, theirs) = (memory_of(template)?, memory_of(&source)?);
        let (end, mut equal) = (source.manifest.shape.pages(), Vec::new());
        let mut buffers = [(); 2].map(|()| vec![[0; PAGE_BYTES]; BATCH_PAGES]);
        for range in set.pages_of(files::MEMORY).iter().map(|it| it.start..it.end.min(end)) {
            for first in range.clone().step_by(BATCH_PAGES) {
                let count = (first..range.end).take(BATCH_PAGES).count();
                let [ours, others] = buffers.each_mut().map(|buffer| &mut buffer[..count]);
                own.read_exact_at(ours.as_flattened_mut(), first * PAGE)?;
                theirs.read_exact_at(others.as_flattened_mut(), first * PAGE)?;
                let same = (first..).zip(ours.iter().zip(&*others)).filter(|(_, (a, b))| a == b);
                equal.extend(same.map(|(page, _)| page..page + 1));
            }
        }
        let mut pages = union(equal);
        pages.retain(|run| run.end - run.start >= LEAST_RUN_PAGES);
        for run in &pages {
            let length = (run.end - run.start) * PAGE;
            fadvise(&own, run.start * PAGE, length.try_into().ok(), Advice::DontNeed)?;
        }
        Ok(Self { source, pages })
    }

    pub fn extents(&self, shape: Shape) -> io::Result<Extents> {
        Ok(Extents::of_equal_pages(memory_of(&self.source)?, &self.pages, shape))
    }
}

fn memory_of(template: &Template) -> io::Result<File> {
    let file = File::open(template.folder.join(files::MEMORY))?;
    fadvise(&file, 0, None, Advice::Random)?;
    Ok(file)
}
