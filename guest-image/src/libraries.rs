//! Lists the shared libraries that a program needs.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use pmem_base::tool;

/// For a program in an unpacked Debian tree. The list includes that tree's loader.
pub fn libraries_in_tree(tree: &Path, program: &Path) -> Result<Vec<PathBuf>> {
    let folder = std::path::absolute(tree)?.join("usr/lib/x86_64-linux-gnu");
    let mut list = Command::new(folder.join("ld-linux-x86-64.so.2"));
    list.args(["--inhibit-cache", "--library-path"]).arg(&folder).arg("--list").arg(program);
    Ok(parse_libraries(&tool::run("listing libraries", list)?))
}

/// The paths in lines of `ldd`, such as `libc.so.6 => /lib/libc.so.6 (0x7f…)`.
pub fn parse_libraries(lines: &[String]) -> Vec<PathBuf> {
    let paths = lines.iter().filter_map(|line| {
        let (found, _) = line.rsplit_once(" (0x")?;
        Some(PathBuf::from(found.rsplit(" => ").next()?))
    });
    paths.filter(|path| path.is_absolute()).collect()
}
