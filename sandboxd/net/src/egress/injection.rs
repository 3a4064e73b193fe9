//! Which headers a sandbox's HTTPS requests get, and where its secrets may go. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use data_encoding::BASE64;
use hyper::HeaderMap;
use hyper::header::{HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};

use super::credentials::Secret;
use super::rules::{domain, matches};

const OPENING: &str = "${e2b.secrets.";
const IDENTITY_OPENING: &str = "${e2b.identity.";
/// A random placeholder's reference starts like this. No name has a dot.
pub const RANDOM_PREFIX: &str = "v2.";
const HTTPS_PORT: u16 = 443;
/// Of all hosts, names and values together.
const MAX_BYTES: usize = 32 << 10;
/// These say where a request goes or how it is framed.
const FIXED_HEADERS: [&str; 9] = [
    "connection",
    "content-length",
    "host",
    "keep-alive",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];
/// A guest's own placeholders are replaced only in these. Servers log or return many of the others.
const CREDENTIAL_HEADERS: [&str; 8] = [
    "api-key",
    "apikey",
    "authorization",
    "private-token",
    "x-api-key",
    "x-auth-token",
    "x-goog-api-key",
    "x-subscription-token",
];

pub(super) type Secrets = BTreeMap<String, Option<Secret>>;
type Headers = Vec<(String, String)>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Injection {
    rules: Vec<(Host, Headers)>,
    /// Each secret's name, with a host that may be sent it.
    grants: Vec<(Host, String)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Host {
    pattern: String,
    port: u16,
}

/// What has been put into one request.
#[derive(Debug, Default)]
pub(super) struct Injected {
    pub names: BTreeSet<String>,
    /// What the reply must not show.
    pub hidden: BTreeSet<Vec<u8>>,
}

pub fn placeholder(reference: &str) -> String {
    format!("{OPENING}{reference}}}")
}

pub fn has_random_placeholder(value: &str) -> bool {
    references(value).any(|(_, reference)| reference.starts_with(RANDOM_PREFIX))
}

/// Each placeholder's place in the text, and its reference.
fn references(text: &str) -> impl Iterator<Item = (std::ops::Range<usize>, String)> {
    text.match_indices(OPENING).filter_map(|(start, _)| {
        let rest = &text[start + OPENING.len()..];
        let length = rest.find(|it: char| !it.is_ascii_alphanumeric() && !"-_.".contains(it))?;
        let place = start..start + OPENING.len() + length + 1;
        rest[length..].starts_with('}').then(|| (place, rest[..length].to_ascii_lowercase()))
    })
}

impl Host {
    fn parse(entry: &str, field: &str) -> Result<Self, String> {
        let (name, port) = match entry.trim().split_once(':') {
            Some((name, port)) => (name, port.parse().ok().filter(|&port| port > 0)),
            None => (entry, Some(HTTPS_PORT)),
        };
        let pattern = domain(name).filter(|pattern| pattern != "*");
        pattern.zip(port).map(|(pattern, port)| Self { pattern, port }).ok_or_else(|| {
            format!(
                "network.{field} has '{entry}', which is no host such as api.example.com, \
                 *.example.com or example.com:8443"
            )
        })
    }

    fn covers(&self, name: &str, port: u16) -> bool {
        self.port == port && matches(&self.pattern, name)
    }
}

impl Injection {
    /// `rules` has each host's headers in order, and `secrets` each secret's hosts.
    pub fn parse(
        rules: Vec<(&str, Headers)>,
        secrets: &BTreeMap<String, Vec<String>>,
    ) -> Result<Self, String> {
        let mut parsed = Self::default();
        for (entry, mut headers) in rules {
            let host = Host::parse(entry, "rules")?;
            for (name, value) in &mut headers {
                *value = value.trim_matches([' ', '\t']).into();
                check_header(name, value).map_err(|why| format!("the rule for '{entry}' {why}"))?;
            }
            for (name, value) in &headers {
                let count = headers.iter().filter(|it| it.0.eq_ignore_ascii_case(name)).count();
                if count > 1 && has_random_placeholder(value) {
                    return Err(format!(
                        "the rule for '{entry}' sets {name} twice, once with a random placeholder"
                    ));
                }
            }
            if parsed.rules.iter().any(|(other, _)| *other == host) {
                return Err(format!("network.rules names the host '{entry}' twice"));
            }
            parsed.rules.push((host, headers));
        }
        for (name, hosts) in secrets {
            if hosts.is_empty() || name.contains('.') {
                return Err(format!(
                    "network.secrets needs a secret's name and its hosts, unlike '{name}'"
                ));
            }
            for entry in hosts {
                parsed.grants.push((Host::parse(entry, "secrets")?, name.clone()));
            }
        }
        if serde_json::to_vec(&parsed).is_ok_and(|json| json.len() > MAX_BYTES) {
            let limit = MAX_BYTES >> 10;
            return Err(format!("network.rules and network.secrets may together have {limit} KiB"));
        }
        Ok(parsed)
    }

    /// Whether TLS is never opened.
    pub fn is_empty(&self) -> bool {
        self.hosts().next().is_none()
    }

    /// Those of all secrets that it uses.
    pub fn references(&self) -> BTreeSet<String> {
        let values = self.rules.iter().flat_map(|(_, headers)| headers).map(|(_, value)| value);
        let in_rules = values.flat_map(|value| references(value)).map(|(_, reference)| reference);
        in_rules.chain(self.grants.iter().map(|(_, name)| name.clone())).collect()
    }

    /// The hosts that are no wildcards, as a URL has them.
    pub fn exact_hosts(&self) -> BTreeSet<String> {
        let spell = |host: &Host| match host.port {
            HTTPS_PORT => host.pattern.clone(),
            port => format!("{}:{port}", host.pattern),
        };
        self.hosts().filter(|host| !host.pattern.contains('*')).map(spell).collect()
    }

    pub(super) fn has_port(&self, port: u16) -> bool {
        self.hosts().any(|host| host.port == port)
    }

    /// Whether TLS to this host is opened.
    pub(super) fn covers(&self, name: &str, port: u16) -> bool {
        !self.headers_for(name, port).is_empty() || self.granted(name, port).next().is_some()
    }

    /// The error is for the guest, and has no secret in it.
    pub(super) fn apply(
        &self,
        (name, port): (&str, u16),
        secrets: &Secrets,
        headers: &mut HeaderMap,
    ) -> Result<Injected, String> {
        let (mut injected, sent) = (Injected::default(), headers.clone());
        let granted: Vec<_> = self.granted(name, port).collect();
        let is_granted = |reference: &str| granted.contains(&reference);
        for (header, value) in headers.iter_mut() {
            if CREDENTIAL_HEADERS.contains(&header.as_str())
                && let Ok(text) = value.to_str()
                && let Some(filled) = injected.fill_credential(text, secrets, is_granted)?
            {
                *value = sensitive(&filled)?;
            }
        }
        let rule = self.headers_for(name, port);
        for (header, value) in rule {
            let header = HeaderName::try_from(header).map_err(|error| error.to_string())?;
            if has_random_placeholder(value) && !sent.get_all(&header).iter().eq([value]) {
                headers.remove(header);
            } else {
                headers.insert(header, sensitive(&injected.fill(value, secrets, |_| true)?)?);
            }
        }
        // A server may return what an earlier request has sent.
        let in_rule = rule.iter().flat_map(|(_, value)| references(value)).map(|(_, it)| it);
        let known = in_rule.chain(granted.iter().map(|&it| it.into()));
        let values = known.filter_map(|it| Some(secrets.get(&it)?.as_ref()?.value.trim().into()));
        injected.hidden.extend(values);
        Ok(injected)
    }

    fn hosts(&self) -> impl Iterator<Item = &Host> {
        let with_headers = self.rules.iter().filter(|(_, headers)| !headers.is_empty());
        with_headers.map(|(host, _)| host).chain(self.grants.iter().map(|(host, _)| host))
    }

    /// An exact name goes first, and then the longest wildcard.
    fn headers_for(&self, name: &str, port: u16) -> &[(String, String)] {
        let matching = self.rules.iter().filter(|(host, _)| host.covers(name, port));
        let rank = |(host, _): &&(Host, _)| (!host.pattern.starts_with('*'), host.pattern.len());
        matching.max_by_key(rank).map_or(&[], |(_, headers)| headers)
    }

    fn granted(&self, name: &str, port: u16) -> impl Iterator<Item = &str> {
        self.grants.iter().filter(move |(host, _)| host.covers(name, port)).map(|it| it.1.as_str())
    }
}

impl Injected {
    /// Returns none if there was nothing to replace. git and Docker send a token as the password of
    /// HTTP's Basic scheme, which is in base64.
    fn fill_credential(
        &mut self,
        text: &str,
        secrets: &Secrets,
        is_granted: impl Fn(&str) -> bool,
    ) -> Result<Option<String>, String> {
        let basic = text.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"));
        let login =
            basic.and_then(|(_, it)| String::from_utf8(BASE64.decode(it.as_bytes()).ok()?).ok());
        let plain = login.as_deref().unwrap_or(text);
        let filled = self.fill(plain, secrets, is_granted)?;
        if filled == plain {
            return Ok(None);
        }
        if login.is_none() {
            return Ok(Some(filled));
        }
        let encoded = BASE64.encode(filled.as_bytes());
        self.hidden.insert(encoded.trim_end_matches('=').into());
        Ok(Some(format!("Basic {encoded}")))
    }

    fn fill(
        &mut self,
        text: &str,
        secrets: &Secrets,
        is_granted: impl Fn(&str) -> bool,
    ) -> Result<String, String> {
        let (mut filled, mut done) = (String::new(), 0);
        for (place, reference) in references(text).filter(|(_, it)| is_granted(it)) {
            let Some(Some(Secret { name, value })) = secrets.get(&reference) else {
                return Err(match reference.starts_with(RANDOM_PREFIX) {
                    true => "the secret of a random placeholder no longer exists".into(),
                    false => format!("the secret '{reference}' no longer exists"),
                });
            };
            // A value that was read from a file often ends with a line break.
            let value = value.trim();
            if HeaderValue::try_from(value).is_err() {
                return Err(format!(
                    "the secret '{name}' has a control character, as no header may"
                ));
            }
            if filled.len() > 2 * MAX_BYTES {
                return Err("a header has too many placeholders".into());
            }
            filled.extend([&text[done..place.start], value]);
            done = place.end;
            self.names.insert(name.clone());
        }
        Ok(filled + &text[done..])
    }
}

/// HTTP/2 keeps such a value out of its compression's tables.
fn sensitive(text: &str) -> Result<HeaderValue, String> {
    let mut value = HeaderValue::try_from(text).map_err(|error| error.to_string())?;
    value.set_sensitive(true);
    Ok(value)
}

/// The error quotes no value, since that may be a token.
fn check_header(name: &str, value: &str) -> Result<(), String> {
    match HeaderName::try_from(name) {
        Err(_) => Err(format!("has '{name}', which is no header's name")),
        Ok(header) if FIXED_HEADERS.contains(&header.as_str()) => Err(format!("can't set {name}")),
        Ok(_) if HeaderValue::try_from(value).is_err() => {
            Err(format!("has a control character in {name}"))
        }
        Ok(_) if value.contains(IDENTITY_OPENING) => {
            Err(format!("has a token of iam in {name}, and sandboxd has no iam"))
        }
        Ok(_) if references(value).count() != value.matches(OPENING).count() => {
            Err(format!("has a placeholder in {name} that is not like {}", placeholder("name")))
        }
        Ok(_) => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const TOKEN: &str = "t0ken-of-the-team";

    fn secrets() -> Secrets {
        let secret = |name: &str| Some(Secret { name: name.into(), value: format!("{TOKEN}\n") });
        [("a".into(), secret("a")), ("v2.r".into(), secret("b")), ("gone".into(), None)].into()
    }

    fn rules(hosts: &[(&'static str, &str)]) -> Result<Injection, String> {
        let header = |value: &str| vec![("X-Key".into(), value.into())];
        Injection::parse(hosts.iter().map(|it| (it.0, header(it.1))).collect(), &BTreeMap::new())
    }

    fn send(it: &Injection, host: &str, name: &str, value: &str) -> Result<Option<String>, String> {
        let mut headers = HeaderMap::new();
        headers.insert(HeaderName::try_from(name).unwrap(), value.try_into().unwrap());
        it.apply((host, 443), &secrets(), &mut headers)?;
        Ok(headers.get(name).map(|value| value.to_str().unwrap().into()))
    }

    #[test]
    fn an_exact_host_goes_before_the_longest_wildcard() {
        let it = rules(&[("*.org", "wide"), ("*.A.org", "narrow"), ("x.a.org", "exact")]).unwrap();
        for (host, expected) in
            [("x.a.org", "exact"), ("y.z.a.org", "narrow"), ("a.org", "wide"), ("a.net", "own")]
        {
            assert_eq!(send(&it, host, "x-key", "own").unwrap().unwrap(), expected);
        }
        assert!(it.covers("a.org", 443) && !it.covers("a.org", 8443) && !it.covers("org", 443));
    }

    #[test]
    fn a_random_placeholder_is_replaced_only_if_the_guest_knows_it() {
        let it = rules(&[("a.org", " Key ${e2b.secrets.v2.r}\t")]).unwrap();
        let sent = |value| send(&it, "a.org", "x-key", value).unwrap();
        assert_eq!(sent("Key ${e2b.secrets.v2.r}"), Some(format!("Key {TOKEN}")));
        assert_eq!(sent("${e2b.secrets.v2.r}"), None);
    }

    #[test]
    fn a_wrong_rule_or_a_missing_secret_is_named() {
        for host in ["*", "1.2.3.4", "https://a.org", "a.org:0", "a.*.org"] {
            assert!(rules(&[(host, "")]).unwrap_err().contains(host), "{host}");
        }
        for value in ["a\r\nb", "${e2b.secrets.a", "${e2b.secrets.a b}", "${e2b.identity.tokens.a}"]
        {
            assert!(rules(&[("a.org", value)]).unwrap_err().contains("X-Key"), "{value}");
        }
        let it = rules(&[("a.org", "${e2b.secrets.Gone}")]).unwrap();
        assert!(send(&it, "a.org", "x-key", "").unwrap_err().contains("'gone'"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_secret_goes_only_to_its_hosts_and_only_as_a_credential(
            host in "(x\\.|x)?a\\.org(\\.net)?",
            name in "authorization|x-api-key|origin|user-agent",
            before in "(\\$\\{e2b\\.secrets\\.|[a-z{}$ ]){0,4}",
            reference in "a|A|v2\\.r|b",
            is_basic: bool,
        ) {
            let granted = [("a".into(), vec!["*.a.org".into()])].into();
            let it = Injection::parse(Vec::new(), &granted).unwrap();
            let wrap = |text: String| match is_basic {
                true => format!("Basic {}", BASE64.encode(text.as_bytes())),
                false => text,
            };
            let value = wrap(format!("u:{before}:{}", placeholder(&reference)));
            let is_filled = host == "x.a.org" && reference.len() == 1 && reference != "b"
                && CREDENTIAL_HEADERS.contains(&&*name);
            prop_assume!(references(&before).all(|(_, it)| it != "a"));
            let expected = if is_filled { wrap(format!("u:{before}:{TOKEN}")) } else { value.clone() };
            prop_assert_eq!(send(&it, &host, &name, &value), Ok(Some(expected)));
        }
    }
}
