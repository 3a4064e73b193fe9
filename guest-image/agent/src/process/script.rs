//! Lets a shell's `-c` script be longer than the kernel lets one argument be.

use std::borrow::Cow;

/// Linux's `MAX_ARG_STRLEN`, less the NUL.
const MAX_ARGUMENT_BYTES: usize = (128 << 10) - 1;
const SHELLS: [&str; 4] = ["bash", "sh", "dash", "ash"];

/// Cuts an overlong script into several arguments, which the shell joins and runs. The script sees
/// the `$0` and the parameters that it would have had. Other command lines stay as they are.
pub fn fit<'a>(program: &str, arguments: &'a [String]) -> Cow<'a, [String]> {
    let flags = arguments.iter().take_while(|it| it.starts_with('-') && it.len() < 16).count();
    let (flags, rest) = arguments.split_at(flags);
    let is_shell = program.rsplit('/').next().is_some_and(|name| SHELLS.contains(&name));
    let takes_script = flags.iter().any(|flag| !flag.starts_with("--") && flag.contains('c'));
    let Some((script, rest)) = rest.split_first() else { return arguments.into() };
    if !is_shell || !takes_script || script.len() <= MAX_ARGUMENT_BYTES {
        return arguments.into();
    }

    let (mut script, mut parts) = (script.as_str(), Vec::new());
    while !script.is_empty() {
        let (part, remainder) = script.split_at(script.floor_char_boundary(MAX_ARGUMENT_BYTES));
        parts.push(part);
        script = remainder;
    }
    let joined: String = (1..=parts.len()).map(|number| format!("${{{number}}}")).collect();
    let stub = format!(r#"eval "shift {};{joined}""#, parts.len());
    let (name, parameters) = rest.split_first().map_or((program, rest), |(it, rest)| (it, rest));
    let middle = [&stub, name].into_iter().chain(parts).map(str::to_owned);
    flags.iter().cloned().chain(middle).chain(parameters.iter().cloned()).collect()
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_long_script_runs_as_a_short_one_would() {
        let text = "é $HOME `x` \\ \"'\n".repeat(20_000);
        let script = format!("cat <<'END'\n{text}END\necho $0 $# $2; exit 3");
        for shell in ["/bin/bash", "/bin/sh"] {
            let arguments = ["-ec", &script, "name", "a", "b"].map(str::to_owned);
            let done = Command::new(shell).args(&*fit(shell, &arguments)).output().expect("runs");
            assert!(done.stdout == format!("{text}name 2 b\n").as_bytes());
            assert_eq!(done.status.code(), Some(3));
        }
        let arguments = ["-c".to_owned(), script];
        assert!(*fit("python3", &arguments) == arguments);
    }
}
