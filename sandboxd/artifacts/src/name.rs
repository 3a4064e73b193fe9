//! What users call their templates and snapshots. Within a team, the two share one namespace.

use std::str::FromStr;

use guest_image::Stock;
use sandboxd_common::Error;

pub const DEFAULT_TAG: &str = "default";
/// These are routes below `/templates`.
const ROUTES: [&str; 2] = ["aliases", "tags"];

/// `name` or `name:tag`, in any letter case. E2B puts a team's name and a slash before it, which
/// says nothing here, since nobody sees another team's.
#[derive(Clone, Debug, PartialEq)]
pub struct Name {
    pub name: String,
    pub tag: Option<String>,
}

impl FromStr for Name {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let lower = text.trim().to_ascii_lowercase();
        let own = lower
            .split_once('/')
            .filter(|(team, _)| is_plain(team))
            .map_or(&*lower, |(_, own)| own);
        let (name, tag) = own.split_once(':').map_or((own, None), |(name, tag)| (name, Some(tag)));
        if !is_plain(name) || !tag.is_none_or(is_plain) {
            return Err(Error::Invalid(format!(
                "a template or a snapshot is called name or name:tag, each a letter or digit and \
                 then up to 127 of those, dots, - or _; not '{text}'"
            )));
        }
        Ok(Self { name: name.into(), tag: tag.map(Into::into) })
    }
}

impl Name {
    /// Parses a name that is being looked up, so a malformed one is reported as not found.
    pub fn existing(text: &str) -> Result<Self, Error> {
        text.parse().map_err(|_| not_found(text))
    }

    pub fn tag(&self) -> &str {
        self.tag.as_deref().unwrap_or(DEFAULT_TAG)
    }

    /// The name as a sandbox reports it, without the default tag.
    pub fn id(&self) -> String {
        match self.tag() {
            DEFAULT_TAG => self.name.clone(),
            tag => format!("{}:{tag}", self.name),
        }
    }

    pub fn missing(&self) -> Error {
        not_found(&self.id())
    }

    pub fn check_unreserved(&self) -> Result<(), Error> {
        let name = &self.name;
        if Stock::reserved(name).is_some() {
            return Err(Error::Invalid(format!(
                "'{name}' is the name of a stock template, which can't be changed or deleted"
            )));
        }
        if ROUTES.contains(&name.as_str()) {
            return Err(Error::Invalid(format!("the name '{name}' is reserved")));
        }
        Ok(())
    }
}

pub fn parse_tags(given: &[String]) -> Result<Vec<String>, Error> {
    let parse = |text: &String| {
        let tag = text.trim().to_ascii_lowercase();
        // One may be given with its template's name.
        let tag =
            tag.split_once(':').filter(|(name, _)| is_plain(name)).map_or(&*tag, |(_, tag)| tag);
        is_plain(tag).then(|| tag.to_owned()).ok_or_else(|| {
            Error::Invalid(format!(
                "a tag is a letter or digit and then up to 127 of those, dots, - or _; not '{text}'"
            ))
        })
    };
    let mut tags = given.iter().map(parse).collect::<Result<Vec<_>, _>>()?;
    tags.sort();
    tags.dedup();
    Ok(tags)
}

fn is_plain(part: &str) -> bool {
    part.len() <= 128
        && part.starts_with(|first: char| first.is_ascii_alphanumeric())
        && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

fn not_found(name: &str) -> Error {
    let stock = guest_image::STOCK.map(|stock| stock.name).join(", ");
    Error::NotFound(format!(
        "template '{name}' not found; this server has: {stock}, and the team's templates and \
         snapshots. An image's name must start with its registry, as in docker.io/library/ubuntu"
    ))
}
