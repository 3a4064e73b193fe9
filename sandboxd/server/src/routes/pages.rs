//! The dashboard's files, which are built into the binary. They hold no data, so they need no key.

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Redirect, Response};

use crate::error::ApiError;
use crate::extract::Id;

/// With trusted types and no policy for them, no text can be parsed as HTML.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! files {
    ($folder:expr, [$($name:literal),*]) => {
        &[$(($name, include_str!(concat!($folder, "/", $name)))),*]
    };
}

const DASHBOARD: &[(&str, &str)] = files!(
    "../../dashboard",
    [
        "index.html",
        "style.css",
        "icon.svg",
        "licenses.txt",
        "main.js",
        "api.js",
        "dom.js",
        "sandboxes.js",
        "summary.js",
        "quotas.js",
        "detail.js",
        "history.js",
        "secrets.js",
        "timeline.js",
        "filter.js",
        "log.js",
        "notice.js",
        "shell.js",
        "snapshots.js",
        "steps.js",
        "templates.js",
        "terminal.js",
        "volumes.js",
        "screen.js",
        "inline-styles.js",
        "browser.js",
        "desktop.js",
        "envd.js",
        "take-over.js"
    ]
);

/// `build.rs` takes these from npm packages.
const XTERM: &[(&str, &str)] = files!(env!("OUT_DIR"), ["xterm.js", "xterm.css", "addon-fit.js"]);

pub async fn to_dashboard() -> Redirect {
    Redirect::temporary("/dashboard/")
}

pub async fn index() -> Result<Response, ApiError> {
    dashboard(Id("index.html".into())).await
}

pub async fn dashboard(Id(name): Id) -> Result<Response, ApiError> {
    let missing = || ApiError::new(StatusCode::NOT_FOUND, format!("the dashboard has no {name}"));
    let (_, content) =
        DASHBOARD.iter().chain(XTERM).find(|file| file.0 == name).ok_or_else(missing)?;
    Ok(file(&name, content))
}

pub fn file(name: &str, content: &'static str) -> Response {
    let kind = format!("{}; charset=utf-8", mime_guess::from_path(name).first_or_text_plain());
    let headers = [
        (header::CONTENT_TYPE, &*kind),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-cache"),
    ];
    (headers, content).into_response()
}
