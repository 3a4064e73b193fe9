//! Signed links to a port of a private sandbox, for a person with a browser.
//!
//! A link has a pass in its query: `<expiry>.<token>`, where the token is for the sandbox's traffic
//! secret, the port and the expiry together. The reply puts the pass in a cookie, so that the
//! page's further requests have it too. The guest sees neither.

use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, header};
use jiff::Timestamp;
use sandboxd_store::{TeamId, now};

use super::query;
use super::target::Target;
use crate::headers::FORWARDED_PROTO;
use crate::keys::{Grant, Key, Keys};

/// That of the parameter and of the cookie.
const NAME: &str = "sandboxd_preview";
/// Another sandbox's page can add cookies of this name, which must not hide the real one.
const MAX_COOKIES: usize = 8;
const MISSING: &str = "this sandbox needs its traffic access token in the \
    E2B-Traffic-Access-Token header, or a signed preview link";
const INVALID: &str = "this preview link has expired or is not valid; ask for a new one";

fn claim(secret: &str, port: u16, expiry: i64) -> String {
    format!("preview {secret} {port} {expiry}")
}

/// The query of a link.
pub fn sign(key: &Key, secret: &str, port: u16, expires_at: Timestamp) -> String {
    let expiry = expires_at.as_second();
    format!("{NAME}={expiry}.{}", key.token(&claim(secret, port, expiry)))
}

/// Takes any pass out of the request. Returns what it grants, and the cookie for the reply.
pub async fn check(
    keys: &Keys,
    team: &TeamId,
    secret: &str,
    target: &Target,
    parts: &mut Parts,
) -> Result<(Grant, Option<HeaderValue>), &'static str> {
    if target.on_api_host {
        return Err(MISSING);
    }
    let (in_link, mut in_cookies) = (take_parameter(parts), take_cookies(parts));
    in_cookies.truncate(if is_from_another_page(parts) { 0 } else { MAX_COOKIES });
    let mut refusal = MISSING;
    for pass in in_link.iter().chain(&in_cookies) {
        refusal = INVALID;
        let Some((Ok(expiry), token)) = pass.split_once('.').map(|(a, b)| (a.parse(), b)) else {
            continue;
        };
        let Some(expires_at) = Timestamp::from_second(expiry).ok().filter(|&it| now() < it) else {
            continue;
        };
        // The claim holds the secret, and must not count as a token itself.
        let claim = claim(secret, target.port, expiry);
        if token != claim
            && let Some(mut grant) = keys.check(team, &claim, token.as_bytes()).await
        {
            grant.expires_at = Some(expires_at);
            let is_new = in_link.as_ref() == Some(pass);
            return Ok((grant, is_new.then(|| cookie(parts, expiry, token)).flatten()));
        }
    }
    Err(refusal)
}

fn cookie(parts: &Parts, expiry: i64, token: &str) -> Option<HeaderValue> {
    let is_https = parts.headers.get(FORWARDED_PROTO).is_some_and(|it| it == "https");
    let (age, secure) = (expiry - now().as_second(), if is_https { "; Secure" } else { "" });
    let text =
        format!("{NAME}={expiry}.{token}; Path=/; Max-Age={age}; HttpOnly; SameSite=Lax{secure}");
    text.try_into().ok()
}

fn take_parameter(parts: &mut Parts) -> Option<String> {
    let mut pairs = form_urlencoded::parse(parts.uri.query()?.as_bytes());
    let pass = pairs.find(|(name, _)| name == NAME)?.1.into_owned();
    query::replace(&mut parts.uri, NAME, None);
    Some(pass)
}

fn take_cookies(parts: &mut Parts) -> Vec<String> {
    let all = parts.headers.get_all(header::COOKIE).iter();
    let all = all.flat_map(|it| it.as_bytes().split(|&byte| byte == b';')).map(<[u8]>::trim_ascii);
    let prefix = format!("{NAME}=");
    let (ours, others): (Vec<_>, Vec<_>) = all.partition(|it| it.starts_with(prefix.as_bytes()));
    let passes: Vec<_> =
        ours.iter().map(|it| String::from_utf8_lossy(&it[prefix.len()..]).into_owned()).collect();
    if !passes.is_empty() {
        match HeaderValue::try_from(others.join(&b"; "[..])).ok().filter(|it| !it.is_empty()) {
            Some(rest) => parts.headers.insert(header::COOKIE, rest),
            None => parts.headers.remove(header::COOKIE),
        };
    }
    passes
}

/// All sandboxes are one site to a browser, so it sends the cookie also for another one's page.
/// Such a page may lead the person here, and nothing more.
fn is_from_another_page(parts: &Parts) -> bool {
    let text = |name: &str| parts.headers.get(name).map(|it| it.to_str().unwrap_or_default());
    let is_own = |origin: &str| origin.split_once("://").map(|(_, host)| host) == text("host");
    match text("sec-fetch-site") {
        Some("same-origin" | "none") => false,
        Some(_) => !(parts.method == Method::GET && text("sec-fetch-dest") == Some("document")),
        // Browsers send that only to secure origins, and not for a WebSocket.
        None => text("origin").is_some_and(|origin| !is_own(origin)),
    }
}
