//! What CDP calls a target: a tab, a page, a frame or a worker.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::message::{Raw, parse};

#[derive(Clone, Debug, Deserialize)]
pub struct Target {
    #[serde(rename = "targetId")]
    pub id: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub url: String,
    #[serde(rename = "browserContextId", default)]
    pub context: String,
    /// The target's info as Chromium wrote it. A title may hold a lone surrogate, which a `String`
    /// can't.
    #[serde(skip)]
    pub info: Raw,
}

impl Target {
    pub fn parse(info: &RawValue) -> Option<Self> {
        Some(Self { info: info.to_owned(), ..parse(info)? })
    }

    pub fn is_page(&self) -> bool {
        self.kind == "page"
    }

    /// Whether a browser's session attaches to it. The others are reached through their parents.
    pub fn is_top_level(&self) -> bool {
        matches!(self.kind.as_str(), "page" | "tab" | "service_worker" | "shared_worker")
    }
}

/// A CDP target filter. The first entry that matches a target's kind decides.
#[derive(Clone, Debug, Deserialize)]
pub struct Filter(Vec<Entry>);

#[derive(Clone, Debug, Deserialize)]
struct Entry {
    #[serde(rename = "type")]
    kind: Option<String>,
    #[serde(default)]
    exclude: bool,
}

impl Default for Filter {
    fn default() -> Self {
        let without = |kind: &str| Entry { kind: Some(kind.into()), exclude: true };
        Self(vec![without("browser"), without("tab"), Entry { kind: None, exclude: false }])
    }
}

impl Filter {
    pub fn passes(&self, kind: &str) -> bool {
        let entry = self.0.iter().find(|entry| entry.kind.as_ref().is_none_or(|only| only == kind));
        entry.is_some_and(|entry| !entry.exclude)
    }

    pub fn bytes(&self) -> usize {
        self.0
            .iter()
            .map(|entry| size_of::<Entry>() + entry.kind.as_ref().map_or(0, String::len))
            .sum()
    }
}
