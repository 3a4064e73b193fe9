//! A table of routes, and the three things that are made from it: the router, the OpenAPI file, and
//! the lookup of which node of a cluster answers a request.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Router;
use axum::handler::Handler;
use axum::http::Method;
use axum::routing::{MethodFilter, on};
use utoipa::openapi::schema::Schema;
use utoipa::openapi::{HttpMethod, OpenApi, Paths, RefOr};

use crate::app::App;
use crate::openapi::{self, Description, Signature};

/// Which node of a cluster answers a route.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AnsweredBy {
    #[default]
    AnyNode,
    /// The node that has the sandbox `{id}`.
    Owner,
    /// The same, except that a paused sandbox first moves to the node best placed to resume it.
    NextOwner,
    /// The node that is chosen for a new sandbox.
    NewOwner,
    /// The node that runs the team's builds.
    Builder,
    /// The same, for a request that has no key. Its `{id}` starts with the team.
    BuilderOfUpload,
}

#[derive(Default)]
pub struct Table {
    /// It applies to the routes that are added next.
    answered_by: AnsweredBy,
    router: Router<Arc<App>>,
    nodes: BTreeMap<&'static str, Vec<(Method, AnsweredBy)>>,
    paths: Paths,
    schemas: BTreeMap<String, RefOr<Schema>>,
}

/// A finished table.
pub struct Routes {
    pub router: Router,
    nodes: matchit::Router<(&'static str, Vec<(Method, AnsweredBy)>)>,
}

impl Table {
    /// Says which node answers the routes that follow.
    pub fn answered_by(self, answered_by: AnsweredBy) -> Self {
        Self { answered_by, ..self }
    }

    /// Adds an operation of the API. `line` is its method and its path, as in a request.
    pub fn route<H, T, Arguments>(
        mut self,
        line: &'static str,
        handler: H,
        id: &str,
        summary: &str,
    ) -> Self
    where
        H: Handler<T, Arc<App>> + Signature<Arguments>,
        T: 'static,
    {
        let (method, path) = split(line);
        let mut description = Description::new(path, id, summary);
        H::describe(&mut description);
        self.schemas.extend(description.schemas);
        let verb: HttpMethod = serde_json::from_value(method.as_str().to_lowercase().into())
            .expect("OpenAPI has every method of the table");
        self.paths.add_path_operation(path, vec![verb], description.operation);
        self.undocumented(line, handler)
    }

    /// Adds a route that the OpenAPI file leaves out.
    pub fn undocumented<H: Handler<T, Arc<App>>, T: 'static>(
        mut self,
        line: &'static str,
        handler: H,
    ) -> Self {
        let (method, path) = split(line);
        let filter = MethodFilter::try_from(method.clone()).expect("axum has every such method");
        self.nodes.entry(path).or_default().push((method, self.answered_by));
        Self { router: self.router.route(path, on(filter, handler)), ..self }
    }

    /// For the paths and methods that no route has.
    pub fn fallbacks(self, add: impl FnOnce(Router<Arc<App>>) -> Router<Arc<App>>) -> Self {
        Self { router: add(self.router), ..self }
    }

    pub fn openapi(self) -> OpenApi {
        openapi::document(self.paths, self.schemas)
    }

    pub fn build(self, app: Arc<App>) -> Routes {
        let mut nodes = matchit::Router::new();
        for (path, methods) in self.nodes {
            nodes.insert(path, (path, methods)).expect("the router has accepted the same paths");
        }
        Routes { router: self.router.with_state(app), nodes }
    }
}

impl Routes {
    /// Such as `/sandboxes/{id}`. It is empty if no route has the path.
    pub fn pattern(&self, path: &str) -> &'static str {
        self.nodes.at(path).map_or("", |found| found.value.0)
    }

    /// Also returns the path's `{id}`, or an empty string if it has none.
    pub fn answered_by<'a>(&'a self, method: &Method, path: &'a str) -> (AnsweredBy, &'a str) {
        let Ok(found) = self.nodes.at(path) else {
            return (AnsweredBy::AnyNode, "");
        };
        // The router answers HEAD with the handler for GET.
        let method = if method == Method::HEAD { &Method::GET } else { method };
        let route = found.value.1.iter().find(|route| route.0 == method);
        (route.map_or(AnsweredBy::AnyNode, |route| route.1), found.params.get("id").unwrap_or(""))
    }
}

fn split(line: &str) -> (Method, &str) {
    let (method, path) = line.split_once(' ').expect("a route has a method and a path");
    (method.parse().expect("a route starts with a method"), path)
}
