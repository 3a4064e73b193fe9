//! One of the service's own sessions on a page.

use std::sync::Arc;

use anyhow::Result;
use serde::Serialize;
use serde_json::{Value, json};

use super::Dispatcher;
use crate::router::Params;

/// The isolated world in which our scripts run.
pub const WORLD: &str = "sandboxd";

/// Dropping it detaches.
pub struct PageSession<'a> {
    dispatcher: &'a Arc<Dispatcher>,
    page: &'a str,
    session: String,
}

impl<'a> PageSession<'a> {
    pub async fn new(dispatcher: &'a Arc<Dispatcher>, page: &'a str) -> Result<Self> {
        let session = dispatcher.attach_to(dispatcher.service_session(), page).await?;
        Ok(Self { dispatcher, page, session })
    }

    pub async fn call(&self, method: &str, params: impl Serialize) -> Result<Params> {
        self.dispatcher.call(&self.session, method, params).await
    }

    pub async fn evaluate(&self, expression: String) -> Result<Value> {
        let (Self { dispatcher, page, session }, field) = (self, "executionContextId");
        let world = json!({"frameId": page, "worldName": WORLD});
        let world: i64 = dispatcher.get(session, "Page.createIsolatedWorld", world, field).await?;
        let params = json!({"expression": expression, "contextId": world, "awaitPromise": true});
        dispatcher.get(session, "Runtime.evaluate", params, "result").await
    }
}

impl Drop for PageSession<'_> {
    fn drop(&mut self) {
        self.dispatcher.detach(self.dispatcher.service_session(), &self.session);
    }
}
