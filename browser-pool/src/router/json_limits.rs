//! Rejects JSON that Chromium would refuse or that would be costly to parse, without allocating.

/// Chromium's own limit is 300. Its error for a command that it can't parse has no id, so it could
/// not be routed.
const MAX_DEPTH: usize = 256;
/// Values nested deeper than this stay as text. Only shallower ones are counted, because a parsed
/// value takes many times its length in memory.
const PARSED_DEPTH: usize = 4;
const MAX_PARSED_VALUES: usize = 250_000;

/// Checks nesting depth, number ranges and the count of values. Text that is not JSON may pass.
pub fn check_json_limits(json: &str) -> Result<(), String> {
    let (mut rest, mut depth, mut values) = (json, 0_usize, 0);
    let is_mark = |c: char| matches!(c, '[' | ']' | '{' | '}' | '"' | ',' | '-' | '0'..='9');
    while let Some(at) = rest.find(is_mark) {
        let (token, mut after) = (&rest[at..], &rest[at + 1..]);
        match token.as_bytes()[0] {
            b'"' => after = past_string(after),
            b',' => values += usize::from(depth <= PARSED_DEPTH),
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {
                after =
                    after.trim_start_matches(|c: char| c.is_ascii_digit() || "+-.eE".contains(c));
                if !token[..token.len() - after.len()].parse().is_ok_and(f64::is_finite) {
                    return Err("a number is out of range".into());
                }
            }
        }
        if depth > MAX_DEPTH {
            return Err(format!("it is nested over {MAX_DEPTH} deep"));
        }
        if values > MAX_PARSED_VALUES {
            return Err(format!(
                "its first {PARSED_DEPTH} levels have over {MAX_PARSED_VALUES} values"
            ));
        }
        rest = after;
    }
    Ok(())
}

fn past_string(mut rest: &str) -> &str {
    while let Some((before, after)) = rest.split_once('"') {
        let backslashes = before.len() - before.trim_end_matches('\\').len();
        rest = after;
        if backslashes % 2 == 0 {
            break;
        }
    }
    rest
}
