//! One sandbox's egress rules, as E2B defines them: an allow entry overrides a deny entry, and
//! anything unlisted is allowed.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::{IpNet, Ipv4Net};
use serde::{Deserialize, Serialize};

use super::{Injection, SocksProxy};

const MAX_ENTRIES: usize = 256;
const MAX_NAME_SERVERS: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rules {
    allowed: Vec<Ipv4Net>,
    /// Allowed domains, in lower case. `*.example.com` covers every name below `example.com`, but
    /// not `example.com` itself.
    domains: Vec<String>,
    /// Adjacent ranges are merged, so that denying both halves of the address space counts as
    /// denying everything.
    denied: Vec<Ipv4Net>,
    pub injection: Injection,
    pub proxy: Option<SocksProxy>,
}

impl Rules {
    /// The error names the entry that is wrong. IPv6 entries are valid, and change nothing.
    pub fn parse(
        allow_out: &[String],
        deny_out: &[String],
        internet: bool,
    ) -> Result<Self, String> {
        if allow_out.len().max(deny_out.len()) > MAX_ENTRIES {
            return Err(format!(
                "allowOut and denyOut may each have at most {MAX_ENTRIES} entries"
            ));
        }
        let mut rules = Self::default();
        for entry in allow_out {
            match range(entry) {
                Some(IpNet::V4(range)) => rules.allowed.push(range),
                Some(IpNet::V6(_)) => {}
                None => rules.domains.push(domain(entry).ok_or_else(|| {
                    format!("allowOut has '{entry}', which is no IP address, CIDR range or domain")
                })?),
            }
        }
        for entry in deny_out {
            match range(entry) {
                Some(IpNet::V4(range)) => rules.denied.push(range),
                Some(IpNet::V6(_)) => {}
                None => {
                    return Err(format!(
                        "denyOut has '{entry}', which is no IP address or CIDR range; \
                         to allow only some domains, deny 0.0.0.0/0 and list them in allowOut"
                    ));
                }
            }
        }
        if !internet {
            rules.denied.push(Ipv4Net::default());
        }
        rules.denied = Ipv4Net::aggregate(&rules.denied);
        Ok(rules)
    }

    /// Allows all traffic to these name servers, if any domain is allowed.
    pub fn allow_name_servers(&mut self, servers: &[Ipv4Addr]) -> Result<(), String> {
        if servers.len() > MAX_NAME_SERVERS {
            return Err(format!("dnsServers may have at most {MAX_NAME_SERVERS} entries"));
        }
        if self.have_domains() {
            self.allowed.extend(servers.iter().copied().map(Ipv4Net::from));
        }
        Ok(())
    }

    /// Whether its team's process needs [`Credentials`](super::Credentials) for it.
    pub fn need_credentials(&self) -> bool {
        !self.injection.is_empty() || self.proxy.as_ref().is_some_and(|proxy| proxy.tls.is_some())
    }

    pub(super) fn allow_address(&self, address: Ipv4Addr) -> bool {
        let within = |ranges: &[Ipv4Net]| ranges.iter().any(|range| range.contains(&address));
        within(&self.allowed) || !within(&self.denied)
    }

    pub(super) fn have_domains(&self) -> bool {
        !self.domains.is_empty()
    }

    pub(super) fn allow_domain(&self, name: &str) -> bool {
        let Some(name) = host_name(name) else {
            return false;
        };
        self.domains.iter().any(|pattern| matches(pattern, &name))
    }

    /// Whether the guest may resolve `name`. A DNS query can leak data, so a sandbox that is denied
    /// every address may look up only its allowed domains.
    pub(super) fn allow_lookup(&self, name: &str) -> bool {
        let everything = [Ipv4Net::default()];
        self.denied != everything
            || self.allowed.contains(&everything[0])
            || self.allow_domain(name)
    }
}

fn range(entry: &str) -> Option<IpNet> {
    let entry = entry.trim();
    entry.parse().or_else(|_| entry.parse::<IpAddr>().map(IpNet::from)).ok()
}

/// `name` must have passed [`host_name`].
pub(super) fn matches(pattern: &str, name: &str) -> bool {
    pattern.strip_prefix('*').map_or(name == pattern, |suffix| name.ends_with(suffix))
}

pub(super) fn domain(entry: &str) -> Option<String> {
    match entry.trim() {
        "*" => Some("*".into()),
        entry => match entry.strip_prefix("*.") {
            Some(parent) => Some(format!("*.{}", host_name(parent)?)),
            None => host_name(entry),
        },
    }
}

/// The name in lower case and without a final dot, if it is a host's name.
pub(super) fn host_name(name: &str) -> Option<String> {
    let name = name.strip_suffix('.').unwrap_or(name);
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    // No top-level domain is a number, so this is a mistyped address.
    let is_numeric = name.rsplit('.').next()?.bytes().all(|byte| byte.is_ascii_digit());
    (name.len() <= 253 && name.split('.').all(is_label) && !is_numeric)
        .then(|| name.to_ascii_lowercase())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn parse(allow: &[&str], deny: &[&str]) -> Result<Rules, String> {
        let owned = |entries: &[&str]| entries.iter().map(ToString::to_string).collect::<Vec<_>>();
        Rules::parse(&owned(allow), &owned(deny), true)
    }

    #[test]
    fn a_wildcard_covers_whole_labels_below_its_domain() {
        let rules = parse(&["*.Example.COM", " exact.org. "], &["0.0.0.0/0"]).unwrap();
        for name in ["a.example.com", "A.b.EXAMPLE.com.", "exact.org"] {
            assert!(rules.allow_domain(name), "{name}");
        }
        for name in [
            "example.com",
            "badexample.com",
            "a.exact.org",
            "a\\.example.com",
            "evil.org/.example.com",
        ] {
            assert!(!rules.allow_domain(name), "{name}");
        }
    }

    #[test]
    fn denying_both_halves_closes_dns_too() {
        let rules = parse(&["ok.org"], &["0.0.0.0/1", "128.0.0.0/1"]).unwrap();
        assert!(rules.allow_lookup("ok.org.") && !rules.allow_lookup("secret.evil.org."));
        assert!(parse(&[], &["8.8.8.8"]).unwrap().allow_lookup("any.org."));
    }

    #[test]
    fn a_wrong_entry_is_named() {
        for entry in ["", "1.2.3.400", "1.2.3.4/33", "https://a.org", "a.*.org", "a.org:443"] {
            assert!(parse(&[entry], &[]).unwrap_err().contains(&format!("'{entry}'")), "{entry}");
        }
        assert!(parse(&[], &["a.org"]).unwrap_err().contains("'a.org'"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn allowed_beats_denied_and_the_rest_is_open(
            allow in prop::collection::vec((any::<u32>(), 0..5_u8), 0..3),
            deny in prop::collection::vec((any::<u32>(), 0..5_u8), 0..5),
            address: u32,
            internet: bool,
        ) {
            let text = |ranges: &[(u32, u8)]| -> Vec<String> {
                ranges
                    .iter()
                    .map(|&(base, bits)| format!("{}/{bits}", Ipv4Addr::from(base)))
                    .collect()
            };
            let hits = |ranges: &[(u32, u8)]| {
                ranges.iter().any(|&(base, bits)| (base ^ address).leading_zeros() >= bits.into())
            };
            let rules = Rules::parse(&text(&allow), &text(&deny), internet).unwrap();
            prop_assert_eq!(
                rules.allow_address(address.into()),
                hits(&allow) || (internet && !hits(&deny))
            );
        }
    }
}
