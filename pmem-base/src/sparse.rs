//! Files with holes.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, seek};

/// The bytes that are not in a hole, in rising order.
pub fn data(file: &File) -> io::Result<Vec<Range<u64>>> {
    let mut ranges: Vec<Range<u64>> = Vec::new();
    loop {
        match seek(file, SeekFrom::Data(ranges.last().map_or(0, |last| last.end))) {
            Ok(start) => ranges.push(start..seek(file, SeekFrom::Hole(start))?),
            Err(rustix::io::Errno::NXIO) => return Ok(ranges),
            Err(error) => return Err(error.into()),
        }
    }
}

/// Copies a sparse file to the empty file `to`. Blocks of zeros become holes too.
pub fn copy(from: &File, to: &File) -> io::Result<()> {
    const CHUNK: u64 = 64 << 10;
    to.set_len(from.metadata()?.len())?;
    let mut buffer = vec![0; 64 << 10];
    for range in data(from)? {
        for start in range.clone().step_by(buffer.len()) {
            let chunk = &mut buffer[..(range.end - start).min(CHUNK).try_into().expect("is small")];
            from.read_exact_at(chunk, start)?;
            if chunk.iter().any(|&byte| byte != 0) {
                to.write_all_at(chunk, start)?;
            }
        }
    }
    Ok(())
}
