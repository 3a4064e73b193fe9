//! Environment variables: which a program can be given, and their expansion in a build's steps.

/// What Linux allows one string in a program's environment.
const MAX_VARIABLE_BYTES: usize = 128 << 10;
const MAX_NESTING: usize = 16;

#[derive(Debug, thiserror::Error)]
pub enum VariableError {
    #[error("{0:?} is no name for a variable")]
    InvalidName(String),
    #[error("{0:?} holds a NUL character")]
    HasNul(String),
    #[error("{0:?} is over Linux's limit of 128 KiB")]
    TooLong(String),
    #[error("a value is over Linux's limit of 128 KiB")]
    ExpansionTooLong,
    #[error("variables are nested over {MAX_NESTING} deep")]
    TooDeep,
    #[error("'${{{0}' must go on with }}, :- or :+; write \\$ for a dollar sign")]
    UnknownOperator(String),
    #[error("a '${{' has no '}}'")]
    Unclosed,
}

type Result<T> = std::result::Result<T, VariableError>;

/// A variable that no program can be given would make every command of the sandbox fail.
pub fn check_variable(name: &str, value: &str) -> Result<()> {
    if name.is_empty() || name.contains(['=', '\0']) {
        Err(VariableError::InvalidName(name.into()))
    } else if value.contains('\0') {
        Err(VariableError::HasNul(name.into()))
    } else if name.len() + value.len() + 2 > MAX_VARIABLE_BYTES {
        Err(VariableError::TooLong(name.into()))
    } else {
        Ok(())
    }
}

/// Replaces `$NAME`, `${NAME}`, `${NAME:-word}` and `${NAME:+word}`, the last two also with no
/// colon. `\$` is a dollar sign, and all else stands for itself.
pub fn expand(text: &str, value_of: &dyn Fn(&str) -> Option<String>) -> Result<String> {
    expand_until(&mut { text }, value_of, 0)
}

fn expand_until(
    rest: &mut &str,
    value_of: &dyn Fn(&str) -> Option<String>,
    depth: usize,
) -> Result<String> {
    if depth > MAX_NESTING {
        return Err(VariableError::TooDeep);
    }
    let take = |rest: &mut &str, prefix: &str| {
        rest.strip_prefix(prefix).map(|after| *rest = after).is_some()
    };
    let take_name = |rest: &mut &str| {
        let length =
            rest.find(|it: char| !it.is_ascii_alphanumeric() && it != '_').unwrap_or(rest.len());
        let name = rest[..length].to_owned();
        *rest = &rest[length..];
        name
    };
    let mut out = String::new();
    loop {
        if out.len() >= MAX_VARIABLE_BYTES {
            return Err(VariableError::ExpansionTooLong);
        } else if depth > 0 && take(rest, "}") {
            return Ok(out);
        } else if take(rest, r"\$") {
            out.push('$');
        } else if take(rest, "${") {
            let name = take_name(rest);
            let empty_is_unset = take(rest, ":");
            let value = value_of(&name).filter(|value| !(empty_is_unset && value.is_empty()));
            out += &if !empty_is_unset && take(rest, "}") {
                value.unwrap_or_default()
            } else if take(rest, "-") {
                value.unwrap_or(expand_until(rest, value_of, depth + 1)?)
            } else if take(rest, "+") {
                value.and(Some(expand_until(rest, value_of, depth + 1)?)).unwrap_or_default()
            } else {
                return Err(VariableError::UnknownOperator(name));
            };
        } else if rest
            .strip_prefix('$')
            .is_some_and(|name| name.starts_with(|it: char| it.is_ascii_alphabetic() || it == '_'))
        {
            take(rest, "$");
            out += &value_of(&take_name(rest)).unwrap_or_default();
        } else if let Some(character) = rest.chars().next() {
            out.push(character);
            *rest = &rest[character.len_utf8()..];
        } else {
            return if depth == 0 { Ok(out) } else { Err(VariableError::Unclosed) };
        }
    }
}
