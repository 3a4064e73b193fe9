//! Tracks the origins that a context has shown, because CDP can't list the origins that have local
//! storage.

use url::Url;

use super::allowlist::is_web;
use super::{Router, Target};

/// The limit for each context. The most recent origins are kept.
pub const MAX_ORIGINS: usize = 256;

#[derive(Clone, Debug)]
pub struct Origin {
    pub name: String,
    /// The origin's cached local storage, or `None` if a tab has shown the origin since it was
    /// read.
    pub storage: Option<String>,
}

impl Router {
    pub(super) fn note_visit(&mut self, page: &Target) {
        if page.is_page() && self.owner(page).is_some() {
            self.add_origin(&page.context, &page.url, None);
        }
    }

    pub fn add_origin(&mut self, context: &str, url: &str, storage: Option<String>) {
        if let (Some(context), Some(name)) = (self.contexts.get_mut(context), origin(url)) {
            context.origins.retain(|other| other.name != name);
            context.origins.push_front(Origin { name, storage });
            context.origins.truncate(MAX_ORIGINS);
        }
    }

    /// Caches an origin's local storage, or forgets the origin if it has none. An origin that a tab
    /// is showing is skipped, because its storage may change at any time.
    pub fn note_storage(&mut self, context: &str, name: &str, storage: Option<&str>) {
        let is_shown = self
            .pages()
            .any(|page| page.context == context && origin(&page.url).as_deref() == Some(name));
        if let Some(context) = self.contexts.get_mut(context).filter(|_| !is_shown) {
            context.origins.retain(|other| other.name != name || storage.is_some());
            if let Some(known) = context.origins.iter_mut().find(|other| other.name == name) {
                known.storage = storage.map(Into::into);
            }
        }
    }
}

fn origin(url: &str) -> Option<String> {
    Url::parse(url).ok().filter(is_web).map(|url| url.origin().ascii_serialization())
}
