//! Users' labels on a file: `X-Metadata-<key>` headers, kept as `user.e2b.<key>` attributes.

use std::collections::BTreeMap;
use std::path::Path;

use axum::http::HeaderMap;
use rustix::buffer::spare_capacity;
use rustix::fs::{XattrFlags, getxattr, listxattr, removexattr, setxattr};
use serde::Serialize;

use crate::error::Error;

const HEADER_PREFIX: &str = "x-metadata-";
const ATTRIBUTE_PREFIX: &str = "user.e2b.";
const MAX_NAME_BYTES: usize = 255;
/// ext4 keeps a file's attributes in one block, which has a header, as each entry in it has.
const MAX_BYTES: usize = 4096;
const BLOCK_HEADER_BYTES: usize = 36;
const ENTRY_HEADER_BYTES: usize = 16;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Labels(BTreeMap<String, String>);

impl Labels {
    pub fn from_headers(headers: &HeaderMap) -> Result<Self, Error> {
        let (mut labels, mut bytes) = (BTreeMap::new(), BLOCK_HEADER_BYTES);
        for name in headers.keys() {
            let Some(key) = name.as_str().strip_prefix(HEADER_PREFIX) else {
                continue;
            };
            let value = headers[name].to_str().map_err(|_| {
                Error::invalid(format!("the metadata value of '{key}' must be printable ASCII"))
            })?;
            let longest = MAX_NAME_BYTES - ATTRIBUTE_PREFIX.len();
            if !(1..=longest).contains(&key.len()) {
                return Err(Error::invalid(format!(
                    "a metadata key must have 1 to {longest} bytes"
                )));
            }
            // Of the prefix, `user.` is stored as a number.
            let stored = ["e2b.".len() + key.len(), value.len()];
            bytes += ENTRY_HEADER_BYTES
                + stored.iter().map(|length| length.next_multiple_of(4)).sum::<usize>();
            labels.insert(key.to_owned(), value.to_owned());
        }
        if bytes > MAX_BYTES {
            let message = format!(
                "the metadata takes {bytes} bytes on disk; a file holds at most {MAX_BYTES}"
            );
            return Err(Error::invalid(message));
        }
        Ok(Self(labels))
    }

    /// A file system without attributes gives no labels.
    pub fn read(path: &Path) -> Self {
        let mut names = Vec::with_capacity(MAX_BYTES);
        let _ = listxattr(path, spare_capacity(&mut names));
        let names = String::from_utf8_lossy(&names);
        let labels = names.split('\0').filter_map(|name| {
            let key = name.strip_prefix(ATTRIBUTE_PREFIX)?;
            let mut value = Vec::with_capacity(MAX_BYTES);
            getxattr(path, name, spare_capacity(&mut value)).ok()?;
            Some((key.to_owned(), String::from_utf8_lossy(&value).into_owned()))
        });
        Self(labels.collect())
    }

    /// Replaces all of the file's labels.
    pub fn write(&self, path: &Path) -> rustix::io::Result<()> {
        for key in Self::read(path).0.keys() {
            removexattr(path, format!("{ATTRIBUTE_PREFIX}{key}"))?;
        }
        for (key, value) in &self.0 {
            let name = format!("{ATTRIBUTE_PREFIX}{key}");
            setxattr(path, name, value.as_bytes(), XattrFlags::empty())?;
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
