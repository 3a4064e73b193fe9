//! Pages, in which memory is mapped, compared and stored, and ranges of their numbers.

use std::ops::Range;

pub(crate) const PAGE_BYTES: usize = 4096;
pub(crate) const PAGE: u64 = PAGE_BYTES as u64;
pub(crate) type Page = [u8; PAGE_BYTES];

/// How many threads share the hashing of many pages.
pub(crate) fn hashing_threads() -> std::io::Result<usize> {
    Ok(std::thread::available_parallelism()?.get().min(4))
}

/// The same pages, as ranges that rise and don't touch.
pub(crate) fn union(ranges: impl IntoIterator<Item = Range<u64>>) -> Vec<Range<u64>> {
    let mut ranges = Vec::from_iter(ranges);
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, last| {
        let touches = next.start <= last.end;
        last.end = if touches { last.end.max(next.end) } else { last.end };
        touches
    });
    ranges
}

/// Cuts `whole` at the ends of the rising `ranges`, and says of each part whether it lies in one.
pub(crate) fn cut(
    whole: Range<u64>,
    ranges: &[Range<u64>],
) -> impl Iterator<Item = (Range<u64>, bool)> {
    let (mut start, mut ranges) =
        (whole.start, &ranges[ranges.partition_point(|range| range.end <= whole.start)..]);
    std::iter::from_fn(move || {
        let (end, is_inside) = match ranges {
            _ if start >= whole.end => return None,
            [] => (whole.end, false),
            [next, ..] if start < next.start => (next.start, false),
            [next, rest @ ..] => {
                ranges = rest;
                (next.end, true)
            }
        };
        let end = end.min(whole.end);
        Some((std::mem::replace(&mut start, end)..end, is_inside))
    })
}
