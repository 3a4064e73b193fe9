//! What the pager shows. A file that several views have is one inode, with one page cache.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Result;
use sandboxd_snapshot::Patch;

use super::lazy::Lazy;

#[derive(Debug)]
pub struct Node {
    pub inode: u64,
    pub content: Content,
}

#[derive(Debug)]
pub enum Content {
    Folder(BTreeMap<String, Arc<Node>>),
    File(Arc<Lazy>),
    Image(Image),
}

/// A snapshot's memory as one file. Each read is put together from the template's memory and the
/// snapshot's pages.
#[derive(Debug)]
pub struct Image {
    pub base: Arc<Node>,
    pub packs: Vec<Arc<Node>>,
    /// In rising order.
    pub patches: Vec<Patch>,
}

#[derive(Debug, Default)]
pub struct Tree {
    pub top: BTreeMap<String, Arc<Node>>,
    inodes: HashMap<u64, Weak<Node>>,
    files: HashMap<String, Weak<Node>>,
    /// Counts the inodes. No number is used twice, since the kernel may still cache the old one's
    /// pages.
    made: u64,
}

impl Tree {
    pub fn node(&self, inode: u64) -> Option<Arc<Node>> {
        self.inodes.get(&inode)?.upgrade()
    }

    pub fn file(&self, id: &str) -> Option<Arc<Node>> {
        self.files.get(id)?.upgrade()
    }

    pub fn add(&mut self, content: Content) -> Arc<Node> {
        self.made += 1;
        // The root is 1.
        let node = Arc::new(Node { inode: self.made + 1, content });
        self.inodes.insert(node.inode, Arc::downgrade(&node));
        node
    }

    pub fn add_file(&mut self, id: &str, file: Lazy) -> Arc<Node> {
        let node = self.add(Content::File(file.into()));
        self.files.insert(id.into(), Arc::downgrade(&node));
        node
    }

    pub fn add_folder(&mut self, files: Vec<(&str, Arc<Node>)>) -> Arc<Node> {
        let (mut children, mut deeper) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
        for (path, file) in files {
            match path.split_once('/') {
                Some((folder, rest)) => deeper.entry(folder).or_default().push((rest, file)),
                None => drop(children.insert(path.to_owned(), file)),
            }
        }
        for (name, files) in deeper {
            children.insert(name.into(), self.add_folder(files));
        }
        self.add(Content::Folder(children))
    }

    pub fn keep(&mut self, prefixes: &[String]) {
        self.top.retain(|name, _| prefixes.iter().any(|prefix| name.starts_with(prefix)));
        self.inodes.retain(|_, node| node.strong_count() > 0);
        self.files.retain(|_, node| node.strong_count() > 0);
    }
}

impl Node {
    /// The file that is fetched. For an image, that is the template's memory.
    pub fn lazy(&self) -> Option<&Arc<Lazy>> {
        match &self.content {
            Content::Folder(_) => None,
            Content::File(file) => Some(file),
            Content::Image(image) => image.base.lazy(),
        }
    }

    pub async fn read(&self, offset: u64, to: &mut [u8], time_limit: Duration) -> Result<()> {
        let read = async |node: &Self, offset, to: &mut [u8]| match node.lazy() {
            Some(file) => file.read(offset, to, time_limit).await,
            None => anyhow::bail!("it is a folder"),
        };
        let Content::Image(Image { base, packs, patches }) = &self.content else {
            return read(self, offset, to).await;
        };
        let (mut at, mut rest) = (offset, to);
        while !rest.is_empty() {
            let next = patches.get(patches.partition_point(|it| it.start + it.bytes <= at));
            let (end, from) = match next {
                Some(patch) if patch.start <= at => {
                    let from =
                        |(pack, start): (usize, u64)| (&packs[pack], start + at - patch.start);
                    (patch.start + patch.bytes, patch.from.map(from))
                }
                next => (next.map_or(u64::MAX, |patch| patch.start), Some((base, at))),
            };
            let part;
            (part, rest) = rest.split_at_mut(rest.len().min(usize::try_from(end - at)?));
            match from {
                Some((node, offset)) => read(node, offset, part).await?,
                None => part.fill(0),
            }
            at += part.len() as u64;
        }
        Ok(())
    }
}
