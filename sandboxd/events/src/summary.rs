//! Says in one line what an event is about.

use sandboxd_store::Event;
use serde_json::Value;

use crate::kind;

const MAX_CHARACTERS: usize = 300;

/// It has no control characters, so a terminal can show it.
pub fn summary(event: &Event) -> String {
    let line = describe(event);
    let escaped = line.chars().flat_map(|it| match it.is_control() || is_bidirectional(it) {
        true => it.escape_default().collect(),
        false => vec![it],
    });
    let mut line: String = escaped.take(MAX_CHARACTERS + 1).collect();
    if line.chars().count() > MAX_CHARACTERS {
        line.pop();
        line.push('…');
    }
    line
}

/// These would reorder what is shown.
fn is_bidirectional(character: char) -> bool {
    matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn describe(event: &Event) -> String {
    let data = &event.details.data;
    let text = |name: &str| match &data[name] {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => Vec::from_iter(items.iter().filter_map(Value::as_str)).join(", "),
        other => other.to_string(),
    };
    let with = |before: &str, name: &str, after: &str| match text(name) {
        value if value.is_empty() => value,
        value => format!("{before}{value}{after}"),
    };
    let times = if data["count"] == 1 { String::new() } else { with(", ", "count", " times") };
    let failure = with(", which failed with ", "status", "");
    match &*event.kind {
        kind::CREATED if data["parent_id"].is_string() => with("forked from ", "parent_id", ""),
        kind::CREATED => format!("created from {}", event.details.template_id),
        kind::UPDATED => format!("updated: {}{}", text("change"), with(" to ", "set_timeout", "")),
        kind::PAUSED => format!("paused ({}){}", text("pause_reason"), with(": ", "reason", "")),
        kind::RESUMED => "resumed".into(),
        kind::CHECKPOINTED => "saved in a snapshot".into(),
        kind::KILLED => with("ended: ", "reason", ""),
        kind::COMMAND_STARTED => {
            format!(
                "ran{}{}: {}",
                with(" process ", "pid", ""),
                with(" as ", "user", ""),
                text("command")
            )
        }
        kind::COMMAND_EXITED => {
            format!("process {} exited with {}", text("pid"), text("exit_code"))
        }
        kind::CODE => format!("ran a cell{}: {}", with(" of ", "language", ""), text("code")),
        kind::TUNNEL => with("opened a tunnel to port ", "port", ""),
        kind::FILE_READ => format!("read {} ({} bytes){failure}", text("paths"), text("bytes")),
        kind::FILE_WRITTEN => format!("wrote {} ({} bytes){failure}", text("paths"), text("bytes")),
        kind::FILE_MOVED => format!("moved {} to {}{failure}", text("paths"), text("destination")),
        kind::FOLDER_MADE => format!("made the folder {}{failure}", text("paths")),
        kind::FILE_REMOVED => format!("removed {}{failure}", text("paths")),
        kind::ALLOWED | kind::REFUSED => {
            let outcome = if event.kind == kind::ALLOWED { "allowed" } else { "refused" };
            let place = match data["host"].is_string() {
                true => format!(
                    "{}{}{}",
                    text("host"),
                    with(":", "port", ""),
                    with(" (", "address", ")")
                ),
                false => format!("{}{}", text("address"), with(":", "port", "")),
            };
            format!("{outcome} {} {place}{times}", text("protocol"))
        }
        kind::REQUEST => {
            let port = if data["port"] == 443 { String::new() } else { with(":", "port", "") };
            let (method, secrets) = (text("method"), with(" with the secret ", "secrets", ""));
            format!("{method} https://{}{port}{}{secrets}{times}", text("host"), text("path"))
        }
        kind::DROPPED => with("", "count", " events came too fast to be recorded"),
        other => {
            let mut words = other.split('.').skip(1);
            let [what, done] = [(); 2].map(|()| words.next().unwrap_or_default());
            format!("{done} the {what}{}{}", with(" ", "key_id", ""), with(" '", "name", "'"))
        }
    }
}
