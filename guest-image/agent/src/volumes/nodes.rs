//! The files that the kernel knows, by their inode numbers, with the names by which it has found
//! them. From those come the paths that the server wants.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use volume_protocol::{Attr, File, FileId, LockStamp, Ownership, ROOT_INODE};

/// How long attributes and names are cached with a lease, and without one.
const LEASED_TIME: Duration = Duration::from_secs(300);
pub const UNLEASED_TIME: Duration = Duration::from_secs(1);
/// Of a file's hard links, the latest are kept. The kernel looks another up again if it needs that.
const MAX_NAMES: usize = 8;
const MAX_PATH_BYTES: usize = 4095;

/// A folder's inode number, and a name in it.
pub type Link = (u64, Vec<u8>);

/// Is the same for as long as no other client can have changed anything. It has the number of the
/// connection, and the server's number.
pub type Lease = Option<(u64, u64)>;

pub struct Nodes {
    nodes: HashMap<u64, Node>,
    by_link: HashMap<Link, u64>,
    /// Until when the kernel may be caching a file's name or its attributes.
    cached: HashMap<u64, Instant>,
}

#[derive(Default)]
pub struct Node {
    pub attr: Attr,
    /// Tells the kernel when a new file has got the number of an old one.
    pub generation: u64,
    /// The latest is first.
    pub links: Vec<Link>,
    pub handles: Vec<u64>,
    pub lock_stamp: LockStamp,
    /// The lease under which the kernel's copy of its content is known to be right.
    pub content_lease: Lease,
    lookups: u64,
    valid_until: Option<Instant>,
    is_deleted: bool,
}

impl Node {
    /// How much longer its attributes may be used.
    pub fn time_left(&self) -> Option<Duration> {
        self.valid_until?.checked_duration_since(Instant::now())
    }

    pub fn is_deleted(&self) -> bool {
        self.is_deleted
    }

    fn update(&mut self, attr: Attr, lease: Lease, cached: &mut HashMap<u64, Instant>) {
        let until = Instant::now() + if lease.is_some() { LEASED_TIME } else { UNLEASED_TIME };
        (self.attr, self.valid_until) = (attr, Some(until));
        let latest = cached.entry(attr.id.inode).or_insert(until);
        *latest = until.max(*latest);
    }
}

impl Default for Nodes {
    fn default() -> Self {
        let root = Node { lookups: 1, ..Node::default() };
        Self { nodes: [(ROOT_INODE, root)].into(), by_link: HashMap::new(), cached: HashMap::new() }
    }
}

impl Nodes {
    pub fn get(&mut self, inode: u64) -> Option<&mut Node> {
        self.nodes.get_mut(&inode)
    }

    /// Counts one more reference by the kernel.
    pub fn remember(&mut self, link: Link, attr: Attr, lease: Lease) -> &Node {
        let inode = attr.id.inode;
        self.remove_link(&link);
        let new = || Node { attr, content_lease: lease, ..Node::default() };
        let node = self.nodes.entry(inode).or_insert_with(new);
        let is_another = node.attr.id != attr.id || (node.is_deleted && node.handles.is_empty());
        node.generation += u64::from(is_another);
        let kept = if is_another || attr.is(Ownership::FOLDER) { 0 } else { MAX_NAMES - 1 };
        for old in node.links.drain(kept.min(node.links.len())..) {
            self.by_link.remove(&old);
        }
        node.links.insert(0, link.clone());
        self.by_link.insert(link, inode);
        (node.lookups, node.is_deleted) = (node.lookups + 1, false);
        node.update(attr, lease, &mut self.cached);
        node
    }

    pub fn forget(&mut self, inode: u64, lookups: u64) {
        let Some(node) = self.nodes.get_mut(&inode).filter(|_| inode != ROOT_INODE) else { return };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups == 0 {
            self.cached.remove(&inode);
            for link in self.nodes.remove(&inode).into_iter().flat_map(|node| node.links) {
                self.by_link.remove(&link);
            }
        }
    }

    /// It ignores a file that the kernel doesn't know.
    pub fn update(&mut self, attr: Attr, lease: Lease) {
        let is_same = |node: &&mut Node| node.attr.id == attr.id || attr.id.inode == ROOT_INODE;
        if let Some(node) = self.nodes.get_mut(&attr.id.inode).filter(is_same) {
            node.update(attr, lease, &mut self.cached);
        }
    }

    /// Returns the file that had this name.
    pub fn remove_link(&mut self, link: &Link) -> Option<u64> {
        let inode = self.by_link.remove(link)?;
        let node = self.nodes.get_mut(&inode)?;
        node.links.retain(|other| other != link);
        node.valid_until = None;
        Some(inode)
    }

    /// For a name that we have deleted ourselves.
    pub fn unlink(&mut self, link: &Link) {
        if let Some(node) = self.remove_link(link).and_then(|inode| self.nodes.get_mut(&inode)) {
            let is_folder = node.attr.is(Ownership::FOLDER);
            node.attr.links = if is_folder { 0 } else { node.attr.links.saturating_sub(1) };
            node.is_deleted = node.attr.links == 0;
        }
    }

    pub fn rename(&mut self, from: Link, to: Link, is_exchange: bool) {
        let moved = self.remove_link(&from);
        let exchanged = if is_exchange { self.remove_link(&to) } else { None };
        self.unlink(&to);
        for (inode, link) in [(moved, to), (exchanged, from)] {
            if let Some((inode, node)) = inode.and_then(|it| Some((it, self.nodes.get_mut(&it)?))) {
                node.links.insert(0, link.clone());
                self.by_link.insert(link, inode);
            }
        }
    }

    /// By the latest of its names whose folders are all known.
    pub fn file(&self, inode: u64) -> Option<File> {
        if inode == ROOT_INODE {
            return Some(File::Path { path: Default::default(), id: None });
        }
        let node = self.nodes.get(&inode)?;
        node.links.iter().find_map(|link| self.file_at(link, node.attr.id))
    }

    pub fn file_at<'a>(&'a self, mut link: &'a Link, id: FileId) -> Option<File> {
        let (mut names, mut bytes) = (vec![&link.1[..]], link.1.len());
        while link.0 != ROOT_INODE {
            link = self.nodes.get(&link.0)?.links.first()?;
            names.push(&link.1);
            // Others' renames can make our names form a circle.
            bytes = Some(bytes + 1 + link.1.len()).filter(|&it| it <= MAX_PATH_BYTES)?;
        }
        names.reverse();
        Some(File::Path { path: names.join(&b'/').into(), id: Some(id) })
    }

    /// Stops trusting any attributes, and returns the files of which the kernel must do the same.
    pub fn expire_all(&mut self) -> Vec<(u64, Vec<Link>)> {
        // The kernel starts to count a little later than we do.
        let is_recent = |(_, until): &(u64, Instant)| until.elapsed() < UNLEASED_TIME;
        let expire = |(inode, _)| {
            let node = self.nodes.get_mut(&inode)?;
            node.valid_until = None;
            Some((inode, node.links.clone()))
        };
        std::mem::take(&mut self.cached).into_iter().filter(is_recent).filter_map(expire).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn attr(inode: u64, birth: u64, mode: u32) -> Attr {
        let ownership = Ownership::of_mode(mode);
        Attr { id: FileId { inode, birth }, ownership, links: 1, ..Attr::default() }
    }

    fn path(nodes: &Nodes, inode: u64) -> Option<String> {
        let File::Path { path, .. } = nodes.file(inode)? else { unreachable!() };
        Some(String::from_utf8(path.into_vec()).unwrap())
    }

    #[test]
    fn a_path_follows_renames_and_outlives_one_of_its_links() {
        let (mut nodes, link) = (Nodes::default(), |folder, name: &str| (folder, name.into()));
        nodes.remember(link(1, "a"), attr(2, 0, Ownership::FOLDER), None);
        nodes.remember(link(2, "old"), attr(3, 0, Ownership::REGULAR), None);
        nodes.remember(link(1, "new"), Attr { links: 2, ..attr(3, 0, Ownership::REGULAR) }, None);
        nodes.rename(link(1, "a"), link(1, "b"), false);
        assert_eq!(path(&nodes, 3).unwrap(), "new");
        nodes.unlink(&link(1, "new"));
        assert_eq!(path(&nodes, 3).unwrap(), "b/old");
        nodes.remember(link(2, "self"), attr(2, 0, Ownership::FOLDER), None);
        assert_eq!(path(&nodes, 3), None);
    }

    #[test]
    fn a_reused_inode_number_gets_a_new_generation() {
        let (mut nodes, link) = (Nodes::default(), || (1, b"a".to_vec()));
        let mut generation = |birth, unlinks| {
            let found = nodes.remember(link(), attr(2, birth, Ownership::FOLDER), None).generation;
            if unlinks {
                nodes.unlink(&link());
            }
            found
        };
        let found =
            [(5, false), (5, true), (5, false), (6, false)].map(|it| generation(it.0, it.1));
        assert_eq!(found, [0, 0, 1, 2]);
    }
}
