//! Templates, their builds and their tags. A template's id is its name.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{BuildStatus, UnknownFields};

/// The fields about a build describe the one that has the tag `default`. If there is none, they
/// describe the newest that has a tag, or else the newest.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Template {
    #[serde(rename = "templateID")]
    pub template_id: String,
    pub names: Vec<String>,
    pub aliases: Vec<String>,
    pub tags: Vec<String>,
    /// Only the stock templates are public.
    pub public: bool,
    /// Whether it is a stock template.
    pub is_default: bool,
    #[schema(required)]
    pub description: Option<String>,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
    /// Always null.
    #[schema(required)]
    pub created_by: Option<String>,
    #[schema(required)]
    pub last_spawned_at: Option<Timestamp>,
    pub spawn_count: i64,
    pub build_count: i64,
    #[serde(rename = "buildID")]
    pub build_id: String,
    pub build_status: BuildStatus,
    /// That of the newest build, which may have failed while an earlier one serves.
    pub last_build_status: BuildStatus,
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: u32,
    pub envd_version: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_build: Option<Build>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct TemplateWithBuilds {
    #[serde(flatten)]
    pub template: Template,
    /// One page of them, newest first.
    pub builds: Vec<Build>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Build {
    #[serde(rename = "buildID")]
    pub build_id: String,
    pub status: BuildStatus,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Timestamp>,
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: u32,
    pub envd_version: String,
    pub tags: Vec<String>,
}

/// Each list may be given as repeated keys, or with commas.
#[derive(Clone, Debug, Default, Deserialize, IntoParams)]
#[serde(from = "Vec<(String, String)>")]
pub struct BuildFilter {
    #[param(required = false)]
    pub tags: Vec<String>,
    #[param(required = false)]
    pub statuses: Vec<String>,
}

impl From<Vec<(String, String)>> for BuildFilter {
    fn from(query: Vec<(String, String)>) -> Self {
        let values = |key| {
            let given = query.iter().filter(|pair| pair.0 == key);
            given.flat_map(|pair| pair.1.split(',')).map(String::from).collect()
        };
        Self { tags: values("tags"), statuses: values("statuses") }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct TemplateAlias {
    #[serde(rename = "templateID")]
    pub template_id: String,
    pub public: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct TemplateUpdate {
    /// True is refused with 501, because no team sees another's templates.
    pub public: Option<bool>,
    #[serde(flatten)]
    #[schema(ignore)]
    pub unknown: UnknownFields,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct TemplateNames {
    pub names: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[serde(deny_unknown_fields)]
pub struct TagChange {
    /// The template, or `name:tag` for the build that gets the tags. It is also called `target`.
    #[serde(alias = "target")]
    pub name: String,
    pub tags: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct AddedTags {
    #[serde(rename = "buildID")]
    pub build_id: String,
    pub tags: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Tag {
    pub tag: String,
    #[serde(rename = "buildID")]
    pub build_id: String,
    pub created_at: Timestamp,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct TagCount {
    pub total: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
pub struct TagQuery {
    pub tag: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct TagExists {
    pub exists: bool,
    pub normalized_tag: String,
}
