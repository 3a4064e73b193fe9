//! Changes one parameter of a URL's query, and leaves the others as they were written.

use axum::http::Uri;

/// With no value, the parameter is removed.
pub fn replace(uri: &mut Uri, name: &str, value: Option<&str>) {
    let is_other =
        |pair: &&str| form_urlencoded::parse(pair.as_bytes()).all(|(key, _)| key != name);
    let added = value
        .map(|it| form_urlencoded::Serializer::new(String::new()).append_pair(name, it).finish());
    let others = uri.query().into_iter().flat_map(|query| query.split('&')).filter(is_other);
    let query = others.chain(added.as_deref()).collect::<Vec<_>>().join("&");
    let text = format!("{}{}{query}", uri.path(), if query.is_empty() { "" } else { "?" });
    // Only its length can make it invalid.
    *uri = text.parse().unwrap_or_default();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_the_parameter_goes_and_nothing_else_changes() {
        for (before, value, after) in [
            ("/a?x=%7e+&key=1&k%65y=2&y", None, "/a?x=%7e+&y"),
            ("/?key=1", None, "/"),
            ("/a?key=1&x", Some("a+/"), "/a?x&key=a%2B%2F"),
        ] {
            let mut uri = before.parse().unwrap();
            replace(&mut uri, "key", value);
            assert_eq!(uri, after);
        }
    }
}
