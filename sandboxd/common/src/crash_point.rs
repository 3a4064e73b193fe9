//! Lets a test have the daemon die, or one of its tasks panic, at an exact step.

use std::sync::LazyLock;

static ABORT: LazyLock<Option<String>> = LazyLock::new(|| std::env::var("SANDBOXD_CRASH_AT").ok());
static PANIC: LazyLock<Option<String>> = LazyLock::new(|| std::env::var("SANDBOXD_PANIC_AT").ok());

pub fn crash_point(step: &str) {
    if ABORT.as_deref() == Some(step) {
        std::process::abort();
    }
    assert_ne!(PANIC.as_deref(), Some(step), "SANDBOXD_PANIC_AT");
}
