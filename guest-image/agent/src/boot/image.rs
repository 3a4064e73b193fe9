//! The few changes that an image needs, so that commands in it run as they would in Docker.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;

const PROFILE: &str = "/etc/profile";
/// As on E2B, commands read `~/.bashrc`, where images activate conda and the like. Ubuntu's
/// returns at once if there is no prompt.
const PROFILE_END: &str = r#"
# Added by sandboxd, whose commands run in login shells.
if [ -n "${BASH-}" ]; then
    : "${PS1=\w \$ }"
    [ -f ~/.bash_profile ] || [ -f ~/.profile ] || [ ! -f ~/.bashrc ] || . ~/.bashrc
fi
"#;

/// It changes nothing the second time.
pub fn adapt_image(workdir: Option<&str>) -> io::Result<()> {
    workdir.map(fs::create_dir_all).transpose()?;
    if fs::create_dir("/tmp").is_ok() {
        fs::set_permissions("/tmp", PermissionsExt::from_mode(0o1777))?;
    }
    let old = match fs::read(PROFILE) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        read => read?,
    };
    if old.windows(PROFILE_END.len()).any(|part| part == PROFILE_END.as_bytes()) {
        return Ok(());
    }
    super::replace_file(PROFILE, &adapted_profile(&old))
}

/// A login shell would otherwise drop the image's PATH.
fn adapted_profile(old: &[u8]) -> Vec<u8> {
    let sets_path = |line: &[u8]| {
        let line = line.trim_ascii_start();
        let value = line.strip_prefix(b"export ").unwrap_or(line).strip_prefix(b"PATH=");
        let value = value.map(|it| it.strip_prefix(b"\"").unwrap_or(it));
        value
            .is_some_and(|it| it.starts_with(b"/") && !it.iter().any(|byte| b"$;\\".contains(byte)))
    };
    let lines = old.split_inclusive(|&byte| byte == b'\n');
    let lines = lines.map(|line| if sets_path(line) { b":\n" } else { line });
    lines.chain([PROFILE_END.as_bytes()]).flatten().copied().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_lines_that_replace_the_path_go() {
        let kept = "PATH=\"/opt:$PATH\"\nPATH=/bin; a\nMANPATH=/man\nfi";
        let old = format!("if a; then\n  PATH=\"/bin:/sbin\"\nexport PATH=/bin\n{kept}");
        let new = format!("if a; then\n:\n:\n{kept}{PROFILE_END}");
        assert_eq!(adapted_profile(old.as_bytes()), new.as_bytes());
    }
}
