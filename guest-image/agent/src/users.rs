//! Accounts, read straight from `/etc/passwd` and `/etc/group`. A static glibc would load the
//! image's NSS modules, which were built for another glibc.

use std::fs;
use std::path::{Component, Path, PathBuf};

use guest_protocol::Identity;

use crate::error::{Code, Error};

#[derive(Clone, Debug, PartialEq)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub home: PathBuf,
    pub shell: String,
    /// What an empty path means.
    workdir: PathBuf,
}

impl User {
    /// The named user, or else the sandbox's default one.
    pub fn find(name: Option<&str>, identity: &Identity) -> Result<Self, Error> {
        let name = name.filter(|name| !name.is_empty()).unwrap_or(&identity.user);
        let mut user = Self::named(name)?;
        if let Some(workdir) = &identity.workdir {
            user.workdir = user.resolve(workdir);
        }
        Ok(user)
    }

    /// `user` or `user:group`, as an image may name them. A number needs no account.
    pub fn named(name: &str) -> Result<Self, Error> {
        let (name, group) =
            name.split_once(':').map_or((name, None), |(name, group)| (name, Some(group)));
        let (passwd, id) = (read("/etc/passwd"), name.parse().ok().filter(|&id| id != u32::MAX));
        let found = match id {
            Some(id) => Self::parse(&passwd, &name_of(&passwd, id))
                .or_else(|| Self::parse(&format!("{id}:x:{id}:0::/:/bin/sh"), &id.to_string())),
            None => Self::parse(&passwd, name),
        };
        let unknown = |what, name| {
            Error::new(
                Code::Unauthenticated,
                format!("invalid {what}: '{name}'; the sandbox has no such account"),
            )
        };
        let mut user = found.ok_or_else(|| unknown("username", name))?;
        if let Some(group) = group {
            let groups = read("/etc/group");
            let listed = records(&groups)
                .find(|fields| fields[0] == group)
                .and_then(|fields| fields.get(2).copied());
            user.gid = listed
                .unwrap_or(group)
                .parse()
                .ok()
                .filter(|&id| id != u32::MAX)
                .ok_or_else(|| unknown("group", group))?;
        }
        Ok(user)
    }

    fn parse(passwd: &str, name: &str) -> Option<Self> {
        records(passwd).find_map(|fields| match fields[..] {
            [found, _, uid, gid, _, home, shell] if found == name => Some(Self {
                name: name.into(),
                uid: uid.parse().ok()?,
                gid: gid.parse().ok()?,
                home: home.into(),
                shell: shell.into(),
                workdir: home.into(),
            }),
            _ => None,
        })
    }

    pub fn groups(&self) -> Vec<u32> {
        let text = read("/etc/group");
        let extra = records(&text).filter_map(|fields| match fields[..] {
            [_, _, gid, members] if members.split(',').any(|member| member == self.name) => {
                gid.parse().ok()
            }
            _ => None,
        });
        std::iter::once(self.gid).chain(extra).collect()
    }

    /// Makes `path` absolute. As in E2B, `..` is taken by name, whatever links lie on the way.
    pub fn resolve(&self, path: &str) -> PathBuf {
        if path.is_empty() {
            return self.workdir.clone();
        }
        let path = Path::new(path);
        let mut resolved = PathBuf::from("/");
        for part in self.home.join(path.strip_prefix("~").unwrap_or(path)).components() {
            match part {
                Component::Normal(name) => resolved.push(name),
                Component::ParentDir => drop(resolved.pop()),
                _ => {}
            }
        }
        resolved
    }
}

/// Turns ids into names.
pub struct Names {
    passwd: String,
    group: String,
}

impl Names {
    pub fn load() -> Self {
        Self { passwd: read("/etc/passwd"), group: read("/etc/group") }
    }

    pub fn user(&self, uid: u32) -> String {
        name_of(&self.passwd, uid)
    }

    pub fn group(&self, gid: u32) -> String {
        name_of(&self.group, gid)
    }
}

fn name_of(text: &str, id: u32) -> String {
    let id = id.to_string();
    let found = records(text).find(|fields| fields.get(2) == Some(&id.as_str()));
    found.map_or(id.clone(), |fields| fields[0].to_owned())
}

/// An image without the file has no such accounts.
fn read(path: &str) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

fn records(text: &str) -> impl Iterator<Item = Vec<&str>> {
    text.lines().map(|line| line.split(':').collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    const PASSWD: &str =
        "root:x:0:0:root:/root:/bin/bash\r\nbroken\n\nuser:x:1000:100::/home/user:/bin/sh\n";

    #[test]
    fn accounts_are_found_among_broken_lines() {
        let user = User::parse(PASSWD, "user").unwrap();
        assert_eq!((user.uid, user.gid), (1000, 100));
        assert_eq!(User::parse(PASSWD, "root").unwrap().shell, "/bin/bash");
        assert_eq!(User::parse(PASSWD, "broken"), None);
        assert_eq!(name_of(PASSWD, 1000), "user");
        assert_eq!(name_of(PASSWD, 7), "7");
    }

    #[test]
    fn paths_resolve_against_home() {
        let user = User::parse(PASSWD, "user").unwrap();
        for (given, resolved) in [
            ("", "/home/user"),
            ("~", "/home/user"),
            ("~/a", "/home/user/a"),
            ("~a", "/home/user/~a"),
            ("./a//b/", "/home/user/a/b"),
            ("../../../../etc", "/etc"),
            ("/tmp/~/a", "/tmp/~/a"),
        ] {
            assert_eq!(user.resolve(given).to_str(), Some(resolved), "{given}");
        }
    }
}
