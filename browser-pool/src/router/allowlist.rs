//! The methods that clients may call, and the URLs that they may open.
//!
//! `page_methods.txt` lists the methods that affect only their session's page, frame or worker, or
//! its context. Those are forwarded. Methods that could reach further are listed in [`kind`], and
//! the router has a rule for each. All others are refused, including any that a new Chromium adds.

use std::collections::HashSet;
use std::sync::LazyLock;

use url::Url;

use super::message::CdpError;

/// Chromium's own limit.
const MAX_URL_BYTES: usize = 2 << 20;

static PAGE_METHODS: LazyLock<HashSet<String>> = LazyLock::new(|| {
    let mut domain = "";
    let words = include_str!("page_methods.txt").split_whitespace();
    let methods = words.filter_map(|word| match word.strip_suffix(':') {
        Some(name) => {
            domain = name;
            None
        }
        None => Some(format!("{domain}.{word}")),
    });
    methods.collect()
});

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Only for the session of a page, a frame or a worker.
    Page,
    /// Safe to forward once its ids have been checked.
    Plain,
    /// Like `Plain`, but the router must also make it name a context.
    InContext,
    Attach,
    AttachToBrowser,
    AutoAttach,
    Close,
    Contexts,
    Detach,
    Discover,
    DisposeContext,
    Downloads,
    IgnoreCertificates,
    NewContext,
    NewTarget,
    Targets,
    Window,
}

pub fn kind(method: &str) -> Option<Kind> {
    Some(match method {
        "Browser.getVersion"
        | "Browser.getWindowBounds"
        | "Browser.setContentsSize"
        | "Browser.setWindowBounds"
        | "Target.activateTarget"
        | "Target.closeTarget"
        | "Target.getTargetInfo" => Kind::Plain,
        "Browser.cancelDownload"
        | "Browser.grantPermissions"
        | "Browser.resetPermissions"
        | "Browser.setPermission"
        | "Storage.clearCookies"
        | "Storage.getCookies"
        | "Storage.setCookies" => Kind::InContext,
        "Browser.close" => Kind::Close,
        "Browser.getWindowForTarget" => Kind::Window,
        "Browser.setDownloadBehavior" | "Page.setDownloadBehavior" => Kind::Downloads,
        "Security.setIgnoreCertificateErrors" => Kind::IgnoreCertificates,
        "Target.attachToBrowserTarget" => Kind::AttachToBrowser,
        "Target.attachToTarget" => Kind::Attach,
        "Target.createBrowserContext" => Kind::NewContext,
        "Target.createTarget" => Kind::NewTarget,
        "Target.detachFromTarget" => Kind::Detach,
        "Target.disposeBrowserContext" => Kind::DisposeContext,
        "Target.getBrowserContexts" => Kind::Contexts,
        "Target.getTargets" => Kind::Targets,
        "Target.setAutoAttach" => Kind::AutoAttach,
        "Target.setDiscoverTargets" => Kind::Discover,
        _ if PAGE_METHODS.contains(method) => Kind::Page,
        _ => return None,
    })
}

/// Whether a client that may only watch can call this. None of these changes a page, or reveals
/// more of it than its picture, its title and its URL.
pub fn is_for_viewers(method: &str) -> bool {
    matches!(
        method,
        "Browser.getVersion"
            | "Page.screencastFrameAck"
            | "Page.startScreencast"
            | "Page.stopScreencast"
            | "Target.attachToTarget"
            | "Target.detachFromTarget"
            | "Target.getTargetInfo"
            | "Target.getTargets"
            | "Target.setDiscoverTargets"
    )
}

/// Checks a URL that a page is to open. Chromium's internal pages are refused, because they expose
/// the whole browser and some crash it. `file:` is safe here, because the service answers every
/// such request.
pub fn check_page_url(text: &str) -> Result<Url, CdpError> {
    let url = parse(text)?;
    let is_open = match url.scheme() {
        "http" | "https" | "data" | "file" => true,
        "about" => url.path() == "blank",
        "blob" | "view-source" => parse(url.path())
            .map_or(url.path().starts_with("null/"), |inner| {
                matches!(inner.scheme(), "http" | "https" | "file")
            }),
        _ => false,
    };
    if is_open { Ok(url) } else { Err(closed(text)) }
}

/// Allows only HTTP and HTTPS. This is for requests whose URL is set after the point where the
/// service intercepts `file:` requests.
pub fn check_web_url(text: &str) -> Result<Url, CdpError> {
    Some(parse(text)?).filter(is_web).ok_or_else(|| closed(text))
}

pub fn is_web(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
}

fn parse(text: &str) -> Result<Url, CdpError> {
    let invalid = |why: &dyn std::fmt::Display| {
        CdpError::refused(format!("Cannot navigate to invalid URL: {why}"))
    };
    if text.len() > MAX_URL_BYTES {
        return Err(invalid(&"it is over 2 MiB"));
    }
    Url::parse(text).map_err(|error| invalid(&error))
}

fn closed(text: &str) -> CdpError {
    CdpError::refused(format!("A shared browser does not open this kind of URL here: {text:.100}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chromiums_own_pages_stay_closed_however_they_are_written() {
        for url in [
            "chrome://gpu",
            " CHROME://inducebrowsercrashforrealz",
            "chr\tome://quit",
            "about:crash",
            "view-source:chrome://gpu",
            "view-source:view-source:about:gpu",
            "blob:chrome://gpu/1",
            "devtools://devtools/",
            "filesystem:file:///temporary/",
            "/etc/passwd",
        ] {
            assert!(check_page_url(url).is_err(), "{url}");
        }
        for url in
            ["about:blank#a", "view-source:file:///a", "data:,a", "HTTP://localhost", "blob:null/1"]
        {
            assert!(check_page_url(url).is_ok(), "{url}");
        }
        assert!(check_web_url("file:///etc/passwd").is_err());
    }

    #[test]
    fn no_method_that_spans_the_browser_is_listed_as_a_pages() {
        for domain in ["Browser.", "Target.", "Tracing.", "SystemInfo.", "Extensions."] {
            assert!(!PAGE_METHODS.iter().any(|method| method.starts_with(domain)), "{domain}");
        }
        assert_eq!(kind("Runtime.evaluate"), Some(Kind::Page));
    }
}
