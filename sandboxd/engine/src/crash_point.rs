//! Lets a test have the daemon die at an exact step.

use std::sync::LazyLock;

static CHOSEN: LazyLock<Option<String>> = LazyLock::new(|| std::env::var("SANDBOXD_CRASH_AT").ok());

pub fn crash_point(step: &str) {
    if CHOSEN.as_deref() == Some(step) {
        std::process::abort();
    }
}
