//! Artifacts are the templates and snapshots that sandboxes start from. This crate finds them, and
//! deletes those that nothing needs.
//!
//! An artifact stays for as long as a row of the database refers to it, or some code holds its
//! `Arc`. Code that makes one holds it until the row is written. Garbage collection has two steps,
//! so that it can't miss an artifact that passes from a holder to a row:
//!
//! ```text
//!  in use --- mark, if nobody holds it ---> marked --- remove, if no row refers to it ---> gone
//!    ^-------------------- open --------------'
//! ```

mod artifacts;
mod collection_lock;
mod loaded;
mod local;
mod name;
mod replication;
mod snapshot_stores;
mod template_store;

pub use artifacts::Artifacts;
pub use collection_lock::CollectionLock;
pub use loaded::{LoadedTemplate, LoadedTemplates};
pub use local::LocalArtifacts;
pub use name::{DEFAULT_TAG, Name, parse_tags};
pub use replication::{Need, OpenSnapshot, Replication};
pub use snapshot_stores::SnapshotStores;
pub use template_store::TemplateStore;
