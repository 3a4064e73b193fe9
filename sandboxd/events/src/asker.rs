//! Which API key has asked for the work that is under way. It travels with the task, so that no
//! function between a request and its event needs an argument for it.

use std::sync::OnceLock;

use sandboxd_store::Actor;

tokio::task_local! {
    static ASKER: OnceLock<Actor>;
}

/// None for what the daemon does by itself.
pub fn asker() -> Option<Actor> {
    ASKER.try_with(|it| it.get().cloned()).ok().flatten()
}

pub fn with_asker<T>(
    asker: Option<Actor>,
    work: impl Future<Output = T>,
) -> impl Future<Output = T> {
    ASKER.scope(asker.map(OnceLock::from).unwrap_or_default(), work)
}

/// For work that has begun in [`with_asker`] before its key was known.
pub fn note_asker(asker: Actor) {
    let _ = ASKER.try_with(|it| it.set(asker));
}
