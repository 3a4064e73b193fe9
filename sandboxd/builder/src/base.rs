//! The templates, snapshots and images that a build can start from.

use std::path::PathBuf;

use sandboxd_artifacts::Name;
use sandboxd_oci::{Credentials, Settings};
use sandboxd_snapshot::Recipe;

/// Files that exist before the build. A Dockerfile can name several.
#[derive(Debug)]
pub enum Base {
    /// A template, or a snapshot.
    Template(Name),
    Image(String, Option<Credentials>),
    /// An upload, by its hash.
    Archive(String),
}

/// A [`Base`], once it is on this node.
#[derive(Clone, Debug)]
pub struct BaseFiles {
    /// Lowest first.
    pub layers: Vec<PathBuf>,
    /// Differs whenever the layers' files do.
    pub id: String,
    pub settings: Settings,
    /// Only a template has one.
    pub recipe: Option<Recipe>,
}

impl Base {
    /// E2B's own images mean our stock templates.
    pub fn image(name: &str, credentials: Option<Credentials>) -> Self {
        let stock = match name.trim().trim_start_matches("docker.io/").trim_end_matches(":latest") {
            "e2bdev/base" => &guest_image::BASE,
            "e2bdev/code-interpreter" => &guest_image::INTERPRETER,
            _ => return Self::Image(name.trim().into(), credentials),
        };
        Self::Template(Name { name: stock.name.into(), tag: None })
    }
}
