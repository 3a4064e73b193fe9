//! Reads and classifies a guest's pages. It uses several cores, because the guest is stopped
//! meanwhile.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::mpsc::sync_channel;

use anyhow::Result;

use crate::Ram;
use crate::pack::{Digest, digest};
use crate::page::{PAGE, PAGE_BYTES, Page};

/// Small enough for a core's cache.
const BATCH_PAGES: u8 = 64;
const MAX_THREADS: usize = 4;
const ZEROS: Page = [0; PAGE_BYTES];

#[derive(Clone, Copy, Debug)]
pub(crate) enum Content {
    /// The page equals the template's.
    Original,
    Zeros,
    Data(Digest),
}

/// The template's memory.
struct Original<'a> {
    file: &'a File,
    data: Vec<Range<u64>>,
}

impl Original<'_> {
    /// Reads a batch of pages, or returns none if the batch lies entirely in holes. That is true of
    /// most of what a large guest has written.
    fn read(&self, batch: &Range<u64>) -> io::Result<Vec<Page>> {
        let next = self.data.get(self.data.partition_point(|it| it.end <= batch.start * PAGE));
        if next.is_none_or(|it| it.start >= batch.end * PAGE) {
            return Ok(Vec::new());
        }
        let mut pages = vec![ZEROS; batch.clone().count()];
        self.file.read_exact_at(pages.as_flattened_mut(), batch.start * PAGE)?;
        Ok(pages)
    }
}

/// Calls `visit` for each page in `ranges`, in their order.
pub(crate) fn scan(
    ram: &dyn Ram,
    template: &File,
    ranges: &[Range<u64>],
    mut visit: impl FnMut(u64, &Page, Content) -> Result<()>,
) -> Result<()> {
    let split = |range: &Range<u64>| {
        let end = range.end;
        range
            .clone()
            .step_by(BATCH_PAGES.into())
            .map(move |first| first..end.min(first + u64::from(BATCH_PAGES)))
    };
    let batches: Vec<_> = ranges.iter().flat_map(split).collect();
    let template = &Original { data: pmem_base::sparse::data(template)?, file: template };
    let threads = std::thread::available_parallelism()?.get().min(MAX_THREADS);
    std::thread::scope(|scope| {
        let start = |number| {
            let ((sender, results), batches) = (sync_channel(8), &batches);
            let mut own = batches.iter().skip(number).step_by(threads);
            // It ends early if the visitor has failed.
            scope.spawn(move || {
                own.try_for_each(|batch| sender.send(read(ram, template, batch))).is_ok()
            });
            results
        };
        let results: Vec<_> = (0..threads).map(start).collect();
        for (batch, results) in batches.iter().zip(results.iter().cycle()) {
            let (pages, contents) = results.recv()??;
            for ((number, page), content) in batch.clone().zip(&pages).zip(contents) {
                visit(number, page, content)?;
            }
        }
        Ok(())
    })
}

fn read(
    ram: &dyn Ram,
    template: &Original,
    batch: &Range<u64>,
) -> io::Result<(Vec<Page>, Vec<Content>)> {
    let (mut pages, originals) = (vec![ZEROS; batch.clone().count()], template.read(batch)?);
    ram.read(batch.start, pages.as_flattened_mut())?;
    let content = |(page, original): (&Page, &Page)| match page {
        _ if page == original => Content::Original,
        _ if *page == ZEROS => Content::Zeros,
        _ => Content::Data(digest(page)),
    };
    let contents =
        pages.iter().zip(originals.iter().chain(std::iter::repeat(&ZEROS))).map(content).collect();
    Ok((pages, contents))
}
