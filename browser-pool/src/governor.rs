//! What the pool needs of whoever shares the host's memory between browsers and sandboxes.

use async_trait::async_trait;
use sandboxd_jail::JailHandle;

#[async_trait]
pub trait Governor: std::fmt::Debug + Send + Sync {
    /// Waits until a browser may start, or says why none may.
    async fn wait_for_room(&self, team: &str) -> Result<(), String>;

    /// Takes charge of a browser's jail, until that ends.
    fn govern(&self, team: &str, jail: JailHandle);

    /// Resolves while memory is too short to keep a browser that nobody uses.
    async fn under_pressure(&self);
}
