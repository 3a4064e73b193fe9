//! Parsers for the values of flags that several commands have.

use std::collections::BTreeMap;

/// From flags of the form `NAME=VALUE`, or `NAME` for its value here.
pub fn variables(flags: &[String]) -> BTreeMap<String, String> {
    let read = |flag: &String| match flag.split_once('=') {
        Some((name, value)) => Some((name.to_owned(), value.to_owned())),
        None => Some((flag.clone(), std::env::var(flag).ok()?)),
    };
    flags.iter().filter_map(read).collect()
}

/// From MiB, or from a size as Docker takes it.
pub fn mebibytes(text: &str) -> Result<u32, &'static str> {
    let text = text.to_ascii_lowercase();
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = match &text[number.len()..] {
        "" | "m" | "mb" | "mib" => Some(1),
        "g" | "gb" | "gib" => Some(1024),
        "t" | "tb" | "tib" => Some(1 << 20),
        _ => None,
    };
    let mib = unit.and_then(|unit| number.parse::<u32>().ok()?.checked_mul(unit));
    mib.ok_or("use a whole number of MiB, or a size such as 512m or 2g")
}

pub fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("use KEY=VALUE")
}

/// From `KEY=VALUE`, which sets a label, or `KEY-`, which removes it.
pub fn label_change(text: &str) -> Result<(String, Option<String>), &'static str> {
    let removal =
        |_| Ok((text.strip_suffix('-').ok_or("use KEY=VALUE, or KEY- to remove it")?.into(), None));
    pair(text).map_or_else(removal, |(key, value)| Ok((key, Some(value))))
}

/// From seconds, or from a number with `s`, `m`, `h` or `d`.
pub fn seconds(text: &str) -> Result<u32, &'static str> {
    let text = text.to_ascii_lowercase();
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = match &text[number.len()..] {
        "" | "s" => Some(1),
        "m" => Some(60),
        "h" => Some(3600),
        "d" => Some(86_400),
        _ => None,
    };
    let seconds = unit.and_then(|unit| number.parse::<u32>().ok()?.checked_mul(unit));
    seconds.ok_or("use a whole number of seconds, or a time such as 30m, 12h or 7d")
}

/// From a date, a time with its zone, or how long ago it was.
pub fn time(text: &str) -> Result<jiff::Timestamp, &'static str> {
    let ago = |it: u32| jiff::Timestamp::now() - std::time::Duration::from_secs(it.into());
    let exact = text.parse().or_else(|_| format!("{text}T00:00:00Z").parse()).ok();
    let form = "use a time such as 2h for two hours ago, 2027-01-31, or 2027-01-31T12:00:00Z";
    exact.or_else(|| seconds(text).ok().map(ago)).ok_or(form)
}
