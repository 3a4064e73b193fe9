//! Reads and classifies a guest's pages. It uses several cores, because the guest is stopped
//! meanwhile.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::mpsc::sync_channel;

use anyhow::Result;
use parking_lot::Mutex;

use crate::Ram;
use crate::pack::{Digest, digest};
use crate::page::{PAGE, PAGE_BYTES, Page, hashing_threads};
use crate::page_map::PageLocation;

/// Small enough for a core's cache.
const BATCH_PAGES: u64 = 64;
/// How many batches each thread may be ahead.
const QUEUE_LENGTH: usize = 4;
const ZEROS: Page = [0; PAGE_BYTES];

#[derive(Clone, Copy, Debug)]
pub(crate) enum Content {
    /// The page equals the template's.
    Original,
    /// It is zeros, or an earlier snapshot has stored it.
    Known(PageLocation),
    New(Digest),
}

type Batch = Vec<Range<u64>>;

struct Reader<'a, F> {
    ram: &'a dyn Ram,
    template: &'a File,
    /// The template's bytes that are not in a hole.
    template_data: Vec<Range<u64>>,
    find_unchanged: F,
    /// New memory costs more than a copy does, so buffers are used again.
    spare_buffers: Mutex<Vec<Vec<Page>>>,
}

/// Calls `visit` for each page in `ranges`, in their order. A page for which `find_unchanged` has a
/// place is not hashed.
pub(crate) fn scan(
    ram: &dyn Ram,
    template: &File,
    ranges: &[Range<u64>],
    find_unchanged: impl Fn(u64, &Page) -> Option<PageLocation> + Sync,
    mut visit: impl FnMut(u64, &Page, Content) -> Result<()>,
) -> Result<()> {
    let (batches, threads) = (&batches(ranges), hashing_threads()?);
    let (template_data, spare_buffers) = (pmem_base::sparse::data(template)?, Mutex::default());
    let reader = &Reader { ram, template, template_data, find_unchanged, spare_buffers };
    std::thread::scope(|scope| {
        let start = |number| {
            let (sender, results) = sync_channel(QUEUE_LENGTH);
            let mut own = batches.iter().skip(number).step_by(threads);
            // It ends early if the visitor has failed.
            scope.spawn(move || own.try_for_each(|batch| sender.send(reader.read(batch))).is_ok());
            results
        };
        let results: Vec<_> = (0..threads).map(start).collect();
        for (batch, results) in batches.iter().zip(results.iter().cycle()) {
            let (pages, contents) = results.recv()??;
            for ((number, page), content) in
                batch.iter().cloned().flatten().zip(&pages).zip(contents)
            {
                visit(number, page, content)?;
            }
            reader.spare_buffers.lock().push(pages);
        }
        Ok(())
    })
}

/// Splits long ranges and gathers short ones, which most of a guest's are.
fn batches(ranges: &[Range<u64>]) -> Vec<Batch> {
    let (mut batches, mut room) = (Vec::<Batch>::new(), 0);
    for mut range in ranges.iter().cloned() {
        while !range.is_empty() {
            if room == 0 {
                batches.push(Batch::new());
                room = BATCH_PAGES;
            }
            let part = range.start..range.end.min(range.start + room);
            (room, range.start) = (room - (part.end - part.start), part.end);
            batches.last_mut().expect("one was added").push(part);
        }
    }
    batches
}

impl<F: Fn(u64, &Page) -> Option<PageLocation>> Reader<'_, F> {
    fn read(&self, batch: &Batch) -> io::Result<(Vec<Page>, Vec<Content>)> {
        let (mut buffer, mut originals) = (self.buffer(), self.buffer());
        let mut contents = Vec::new();
        for range in batch {
            let pages = &mut buffer[contents.len()..][..range.clone().count()];
            self.ram.read(range.start, pages.as_flattened_mut())?;
            let originals = self.read_template(range, &mut originals)?;
            let originals = originals.iter().chain(std::iter::repeat(&ZEROS));
            for ((number, page), original) in range.clone().zip(&*pages).zip(originals) {
                contents.push(self.classify(number, page, original));
            }
        }
        self.spare_buffers.lock().push(originals);
        Ok((buffer, contents))
    }

    fn buffer(&self) -> Vec<Page> {
        let spare = self.spare_buffers.lock().pop();
        spare.unwrap_or_else(|| (0..BATCH_PAGES).map(|_| ZEROS).collect())
    }

    /// Returns no pages if all lie in holes. That is true of most of what a large guest has written.
    fn read_template<'a>(
        &self,
        range: &Range<u64>,
        buffer: &'a mut [Page],
    ) -> io::Result<&'a [Page]> {
        let data = &self.template_data;
        let next = data.get(data.partition_point(|it| it.end <= range.start * PAGE));
        if next.is_none_or(|it| it.start >= range.end * PAGE) {
            return Ok(&[]);
        }
        let pages = &mut buffer[..range.clone().count()];
        self.template.read_exact_at(pages.as_flattened_mut(), range.start * PAGE)?;
        Ok(pages)
    }

    fn classify(&self, number: u64, page: &Page, original: &Page) -> Content {
        if page == original {
            Content::Original
        } else if *page == ZEROS {
            Content::Known(PageLocation::Zeros)
        } else {
            let unchanged = (self.find_unchanged)(number, page);
            unchanged.map_or_else(|| Content::New(digest(page)), Content::Known)
        }
    }
}
